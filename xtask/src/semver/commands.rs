//! The program's commands, flags and arguments, from its help.

use anyhow::Result;

use super::interface::Interface;
use crate::process::Run;
use crate::program::Program;

pub fn read(program: &Program) -> Result<Interface> {
    let (mut interface, mut pending) = (Interface::default(), vec!["kernary".to_owned()]);
    while let Some(command) = pending.pop() {
        let help = program.command().args(command.split(' ').skip(1)).arg("-h").read()?;
        describe(&mut interface, &command, &help);
        let listed = entries(&help, "Commands:");
        let names = listed.iter().filter_map(|entry| entry.split(' ').next()).filter(|name| *name != "help");
        pending.extend(names.map(|name| format!("{command} {name}")));
    }
    Ok(interface)
}

fn describe(interface: &mut Interface, command: &str, help: &str) {
    interface.offer(command, "");
    let usage = help.lines().find(|line| line.starts_with("Usage:")).unwrap_or_default();
    // Clap spells out the required flags there. A group is known by its first.
    for flag in usage.split(' ').map(|word| word.trim_start_matches('<')).filter(|word| word.starts_with('-'))
    {
        interface.demand(command, flag);
    }
    for (number, entry) in (1..).zip(entries(help, "Arguments:")) {
        let name = format!("argument {number}");
        describe_values(interface, &format!("{command} {name}"), &entry, true);
        if entry.starts_with('<') {
            interface.demand(command, name);
        }
    }
    for entry in entries(help, "Options:") {
        let takes_value = spelling(&entry).contains('<');
        for flag in spelling(&entry).split([',', ' ']).filter(|word| word.starts_with('-')) {
            describe_values(interface, &format!("{command} {flag}"), &entry, takes_value);
        }
    }
}

fn describe_values(interface: &mut Interface, name: &str, entry: &str, takes_value: bool) {
    let note = |opening| Some(entry.split_once(opening)?.1.split_once(']')?.0);
    interface.offer(name, if takes_value { "takes a value" } else { "takes no value" });
    if spelling(entry).ends_with("...") {
        interface.offer(format!("{name} repeated"), "");
    }
    if let Some(default) = note("[default: ") {
        interface.offer(format!("{name} by default"), default);
    }
    if let Some(values) = note("[possible values: ") {
        interface.demand(name, "one of a list of values");
        values.split(", ").for_each(|value| interface.offer(format!("{name} {value}"), ""));
    }
}

/// What comes before an entry's description, such as `-d, --device <D>`.
fn spelling(entry: &str) -> &str {
    entry.split("  ").next().unwrap_or_default()
}

/// The entries under a heading, each joined to the deeper lines that continue it.
fn entries(help: &str, heading: &str) -> Vec<String> {
    const DESCRIPTION_INDENT: &str = "          ";
    let section = help.lines().skip_while(|line| *line != heading).skip(1);
    let mut entries = Vec::<String>::new();
    for line in
        section.take_while(|line| line.is_empty() || line.starts_with(' ')).filter(|line| !line.is_empty())
    {
        match entries.last_mut() {
            Some(entry) if line.starts_with(DESCRIPTION_INDENT) => entry.push_str(line),
            _ => entries.push(line.trim().into()),
        }
    }
    entries
}

#[cfg(test)]
mod tests {
    use super::*;

    const HELP: &str = "Usage: k test [OPTIONS] --device <D> [FILTER]...

Arguments:
  [FILTER]...  Words

Options:
      --device <D>   The device
      --tier <TIER>
          Cases [default: quick] [possible values: quick, full]
  -v, --verbose      More
";

    #[test]
    fn only_edits_that_fail_an_old_command_line_are_breaks() {
        let breaks = |from, to| {
            let [mut before, mut after] = [Interface::default(), Interface::default()];
            describe(&mut before, "test", HELP);
            describe(&mut after, "test", &HELP.replace(from, to));
            before.breaks_in(&after).join("; ")
        };
        assert_eq!(breaks("full]", "full, huge]\n      --json  New"), "");
        assert_eq!(breaks("FILTER", "WORDS"), "");
        assert_eq!(breaks("-v,", "   "), "gone: test -v");
        assert_eq!(breaks(", full", ""), "gone: test --tier full");
        assert_eq!(
            breaks("default: quick", "default: full"),
            "test --tier by default was `quick`, and is `full`"
        );
        assert_eq!(breaks("[OPTIONS]", "--tier <TIER>"), "test now requires --tier");
        assert_eq!(breaks("[FILTER]", "<FILTER>"), "test now requires argument 1");
    }
}
