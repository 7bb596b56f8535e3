//! Cases in the words of other libraries: a layer with its backward pass, run through the public ops.

use kernary_core::backend::{OpDef, Slot};
use kernary_core::ops::families::{Gated, Loss};
use kernary_core::ops::{
    Fp6Quantize, Rope, cross_entropy, geglu, geglu_backward, jsd, kl_div, layer_norm, layer_norm_backward,
    linear_cross_entropy, rms_norm, rms_norm_backward, swiglu, swiglu_backward,
};
use kernary_core::{Call, DType, Device, Layout, Tensor, View};

use super::compare::Answer;
use super::fields::{Fields, Step, failed, unsupported};
use super::optimizer_form;
use crate::array::Array;
use crate::case::Setting;

type Form = fn(&Device, &mut Fields<'_>) -> Step<Vec<Answer>>;

pub(super) fn find(op: &str) -> Option<Form> {
    Some(match op {
        "rms_norm" => rms_norm,
        "layer_norm" => layer_norm,
        "swiglu" => |device, fields| gated(device, fields, [&swiglu::OP, &swiglu_backward::OP], &[]),
        "geglu" => |device, fields| {
            gated(device, fields, [&geglu::OP, &geglu_backward::OP], &[("approximate", geglu::APPROXIMATE)])
        },
        "rope" => rope,
        "cross_entropy" => cross_entropy,
        "linear_cross_entropy" => linear_cross_entropy,
        "kl_div" => kl_div,
        "jsd" => jsd,
        "lamb" => optimizer_form::lamb,
        "adamw" => optimizer_form::adamw,
        "fp6_encode" => fp6_encode,
        _ => return None,
    })
}

/// One op's call, with the file's name for each slot. Optional inputs that the file lacks stay unset.
struct Pass<'a> {
    call: Call<'a>,
    outputs: Vec<(Slot, &'static str, Layout)>,
}

impl<'a> Pass<'a> {
    fn new(op: &'static OpDef, options: &Settings) -> Self {
        let call = options.0.iter().fold(Call::new(op), |call, (name, setting)| {
            setting.apply(call, op.slot(name).expect("the passes of a layer share their options"))
        });
        Self { call, outputs: Vec::new() }
    }

    fn input(self, slot: Slot, tensor: impl Into<Option<&'a Tensor>>) -> Self {
        Self {
            call: tensor.into().into_iter().fold(self.call, |call, tensor| call.input(slot, tensor)),
            ..self
        }
    }

    /// An output like `model`, if there is one.
    fn output<'m>(mut self, slot: Slot, name: &'static str, model: impl Into<Option<&'m Tensor>>) -> Self {
        self.outputs.extend(model.into().map(|model| (slot, name, model.layout())));
        self
    }

    /// The loss in f32, as `y`.
    fn loss(mut self, slot: Slot, shape: &[usize]) -> Step<Self> {
        self.outputs.push((slot, "y", Layout::new(DType::F32, shape)?));
        Ok(self)
    }

    fn run(self, device: &Device, dtype: DType) -> Step<Vec<Answer>> {
        let mut tensors =
            self.outputs.iter().map(|output| device.zeros(output.2)).collect::<Result<Vec<_>, _>>()?;
        let outputs = self.outputs.iter().zip(&mut tensors);
        device.run(outputs.fold(self.call, |call, (output, tensor)| call.output(output.0, tensor)))?;
        answers(self.outputs.iter().map(|output| output.1).zip(&tensors), dtype)
    }
}

/// Options by the names of their slots.
struct Settings(Vec<(&'static str, Setting)>);

impl Settings {
    /// Reads the option for each slot, under the name paired with it.
    fn read(fields: &mut Fields<'_>, options: &[(&str, Slot)]) -> Step<Self> {
        let mut settings = Vec::new();
        for &(name, slot) in options {
            settings.extend(fields.options.setting(name, slot)?.map(|setting| (slot.name(), setting)));
        }
        Ok(Self(settings))
    }

    /// `each` if there is no reduction, and otherwise the shape of one number.
    fn loss_shape<'s>(&self, each: &'s [usize]) -> &'s [usize] {
        let is_unreduced =
            |option: &_| matches!(option, ("reduction", Setting::Choice(name)) if name == "none");
        if self.0.iter().any(is_unreduced) { each } else { &[] }
    }
}

fn answers<'t>(tensors: impl IntoIterator<Item = (&'t str, &'t Tensor)>, dtype: DType) -> Step<Vec<Answer>> {
    tensors.into_iter().map(|(name, tensor)| Ok(Answer::new(name, Array::download(tensor)?, dtype))).collect()
}

fn upload<const N: usize>(
    device: &Device,
    fields: &mut Fields<'_>,
    names: [&str; N],
) -> Step<[Option<Tensor>; N]> {
    let mut tensors = [const { None }; N];
    for (tensor, name) in tensors.iter_mut().zip(names) {
        *tensor = fields.optional(name)?.map(|array| array.upload(device)).transpose()?;
    }
    Ok(tensors)
}

fn rms_norm(device: &Device, fields: &mut Fields<'_>) -> Step<Vec<Answer>> {
    use {rms_norm as forward, rms_norm_backward as backward};
    let options = [("eps", forward::EPS), ("offset", forward::OFFSET), ("casting", forward::CASTING)];
    let options = Settings::read(fields, &options)?;
    let (x, [w, dy]) = (fields.input("x")?.upload(device)?, upload(device, fields, ["w", "dy"])?);
    fields.finish()?;
    let pass = Pass::new(&forward::OP, &options).input(forward::X, &x).input(forward::WEIGHT, &w);
    let mut answers = pass.output(forward::Y, "y", &x).run(device, x.dtype())?;
    if let Some(dy) = &dy {
        let pass = Pass::new(&backward::OP, &options).input(backward::X, &x).input(backward::DY, dy);
        let pass = pass.input(backward::WEIGHT, &w).output(backward::DX, "dx", &x);
        answers.extend(pass.output(backward::DWEIGHT, "dw", &w).run(device, x.dtype())?);
    }
    Ok(answers)
}

fn layer_norm(device: &Device, fields: &mut Fields<'_>) -> Step<Vec<Answer>> {
    use {layer_norm as forward, layer_norm_backward as backward};
    let options = Settings::read(fields, &[("eps", forward::EPS)])?;
    let (x, [w, b, dy]) = (fields.input("x")?.upload(device)?, upload(device, fields, ["w", "b", "dy"])?);
    fields.finish()?;
    let pass = Pass::new(&forward::OP, &options).input(forward::X, &x).input(forward::WEIGHT, &w);
    let mut answers = pass.input(forward::BIAS, &b).output(forward::Y, "y", &x).run(device, x.dtype())?;
    if let Some(dy) = &dy {
        let pass = Pass::new(&backward::OP, &options).input(backward::X, &x).input(backward::DY, dy);
        let pass = pass.input(backward::WEIGHT, &w).output(backward::DX, "dx", &x);
        let pass = pass.output(backward::DWEIGHT, "dw", &w).output(backward::DBIAS, "db", &b);
        answers.extend(pass.run(device, x.dtype())?);
    }
    Ok(answers)
}

fn gated(
    device: &Device,
    fields: &mut Fields<'_>,
    [forward, backward]: [&'static OpDef; 2],
    options: &[(&str, Slot)],
) -> Step<Vec<Answer>> {
    let options = Settings::read(fields, options)?;
    let (gate, up) = (fields.input("gate")?.upload(device)?, fields.input("up")?.upload(device)?);
    let [dy] = upload(device, fields, ["dy"])?;
    fields.finish()?;
    let pass = |op| {
        let slots = Gated::of(op);
        (slots, Pass::new(op, &options).input(slots.gate, &gate).input(slots.up, &up))
    };
    let (slots, first) = pass(forward);
    let mut answers = first.output(slots.y, "y", &gate).run(device, gate.dtype())?;
    if let Some(dy) = &dy {
        let (slots, second) = pass(backward);
        let second = second.input(slots.dy, dy).output(slots.dgate, "dgate", &gate);
        answers.extend(second.output(slots.dup, "dup", &gate).run(device, gate.dtype())?);
    }
    Ok(answers)
}

/// Where `layout` puts the heads.
fn head_dimension(fields: &mut Fields<'_>) -> Step<usize> {
    const LAYOUTS: [&str; 2] = ["batch,head,seq,dim", "batch,seq,head,dim"];
    let Some(layout) = fields.options.text("layout")? else { return Ok(1) };
    let position =
        LAYOUTS.iter().position(|known| *known == layout.replace(' ', "").replace("heads", "head"));
    let unknown = || unsupported(format!("option `layout` is {layout:?}, but must be one of {LAYOUTS:?}"));
    position.map(|position| position + 1).ok_or_else(unknown)
}

/// The first half of a table that holds each angle twice, as `[batch or 1, seq, pairs]`.
fn angles(device: &Device, fields: &mut Fields<'_>, name: &str) -> Step<Tensor> {
    let table = fields.input(name)?;
    let (batch, seq, width) = match table.shape[..] {
        [seq, width] if width % 2 == 0 => (1, seq, width),
        [batch, seq, width] if width % 2 == 0 => (batch, seq, width),
        _ => {
            let shape = &table.shape;
            return Err(failed(format!(
                "`{name}` has shape {shape:?}, but must be [batch, seq, width] with an even width"
            )));
        }
    };
    let half_bytes = width / 2 * table.dtype.size();
    let rows = || table.bytes.chunks((2 * half_bytes).max(1)).map(|row| row.split_at(half_bytes));
    if let Some(row) = rows().position(|(first, second)| first != second) {
        return Err(unsupported(format!(
            "row {row} of `{name}` has two different halves, but must hold each angle in both"
        )));
    }
    let bytes = rows().flat_map(|(first, _)| first).copied().collect();
    Ok(Array { dtype: table.dtype, shape: vec![batch, seq, width / 2], bytes }.upload(device)?)
}

fn rope(device: &Device, fields: &mut Fields<'_>) -> Step<Vec<Answer>> {
    let (heads, x) = (head_dimension(fields)?, fields.input("x")?.upload(device)?);
    let (cos, sin) = (angles(device, fields, "cos")?, angles(device, fields, "sin")?);
    let [dy] = upload(device, fields, ["dy"])?;
    fields.finish()?;
    if x.shape().len() != 4 {
        return Err(failed(format!("`x` has shape {:?}, but must have 4 dimensions", x.shape())));
    }
    let rotate = |name, input: View<'_>, backward| {
        let mut output = device.zeros(x.layout())?;
        let call = Rope::new(input.transpose(1, heads)?, &cos, &sin, output.view_mut().transpose(1, heads)?);
        device.run(call.backward(backward))?;
        Ok(Answer::new(name, Array::download(&output)?, x.dtype()))
    };
    [Some(rotate("y", x.view(), false)), dy.map(|dy| rotate("dx", dy.view(), true))]
        .into_iter()
        .flatten()
        .collect()
}

/// Other libraries give a loss, and so take its gradient, in the dtype of the data.
fn upload_dloss(device: &Device, fields: &mut Fields<'_>) -> Step<Option<Tensor>> {
    Ok(fields.optional("dy")?.map(|dy| dy.cast(DType::F32).upload(device)).transpose()?)
}

/// What both cross-entropies take besides their logits.
struct Labelling {
    options: Settings,
    target: Tensor,
    class_weight: Option<Tensor>,
    dy: Option<Tensor>,
}

impl Labelling {
    fn read(device: &Device, fields: &mut Fields<'_>) -> Step<Self> {
        use cross_entropy::*;
        let options =
            [REDUCTION, IGNORE_INDEX, LABEL_SMOOTHING, SOFTCAP, LOGIT_SCALE].map(|slot| (slot.name(), slot));
        let options =
            Settings::read(fields, &[options.as_slice(), &[("lse_square_scale", Z_LOSS)]].concat())?;
        let (target, [class_weight]) =
            (fields.input("target")?.upload(device)?, upload(device, fields, ["class_weight"])?);
        Ok(Self { options, target, class_weight, dy: upload_dloss(device, fields)? })
    }

    fn pass(&self, op: &'static OpDef) -> Step<Pass<'_>> {
        let slots = Loss::of(op);
        let pass =
            Pass::new(op, &self.options).input(slots.labels, &self.target).input(slots.dloss, &self.dy);
        pass.input(slots.class_weight, &self.class_weight)
            .loss(slots.loss, self.options.loss_shape(self.target.shape()))
    }
}

fn cross_entropy(device: &Device, fields: &mut Fields<'_>) -> Step<Vec<Answer>> {
    use cross_entropy::*;
    let (x, labelling) = (fields.input("x")?.upload(device)?, Labelling::read(device, fields)?);
    fields.finish()?;
    labelling.pass(&OP)?.input(LOGITS, &x).output(DLOGITS, "dx", &x).run(device, x.dtype())
}

fn linear_cross_entropy(device: &Device, fields: &mut Fields<'_>) -> Step<Vec<Answer>> {
    use linear_cross_entropy::*;
    let (x, w) = (fields.input("x")?.upload(device)?, fields.input("w")?.upload(device)?);
    let ([b], labelling) = (upload(device, fields, ["b"])?, Labelling::read(device, fields)?);
    fields.finish()?;
    let pass = labelling.pass(&OP)?.input(X, &x).input(WEIGHT, &w).input(BIAS, &b);
    pass.output(DX, "dx", &x).output(DWEIGHT, "dw", &w).output(DBIAS, "db", &b).run(device, x.dtype())
}

fn kl_div(device: &Device, fields: &mut Fields<'_>) -> Step<Vec<Answer>> {
    use kl_div::*;
    let options = Settings::read(fields, &[("reduction", REDUCTION), ("log_target", LOG_TARGET)])?;
    let (x, target) = (fields.input("x")?.upload(device)?, fields.input("target")?.upload(device)?);
    let dy = upload_dloss(device, fields)?;
    fields.finish()?;
    let pass = Pass::new(&OP, &options).input(X, &x).input(TARGET, &target).input(DLOSS, &dy);
    pass.loss(LOSS, options.loss_shape(x.shape()))?.output(DX, "dx", &x).run(device, x.dtype())
}

fn jsd(device: &Device, fields: &mut Fields<'_>) -> Step<Vec<Answer>> {
    use jsd::*;
    let options = Settings::read(fields, &[("beta", BETA), ("ignore_index", IGNORE_INDEX)])?;
    let (x, target) = (fields.input("x")?.upload(device)?, fields.input("log_target")?.upload(device)?);
    let ([labels], dy) = (upload(device, fields, ["labels"])?, upload_dloss(device, fields)?);
    fields.finish()?;
    let pass = Pass::new(&OP, &options).input(X, &x).input(LOG_TARGET, &target).input(LABELS, &labels);
    pass.input(DLOSS, &dy).loss(LOSS, &[])?.output(DX, "dx", &x).run(device, x.dtype())
}

fn fp6_encode(device: &Device, fields: &mut Fields<'_>) -> Step<Vec<Answer>> {
    let name = fields.options.text("format")?.ok_or_else(|| failed("option `format` is missing"))?;
    let format = DType::FP6.iter().find(|format| format.name() == name);
    let &format = format
        .ok_or_else(|| unsupported(format!("option `format` is {name:?}, but must be e3m2 or e2m3")))?;
    let x = fields.input("x")?.upload(device)?;
    fields.finish()?;
    let (mut codes, row) = (device.zeros(Layout::new(format, x.shape())?)?, [1, x.layout().len()]);
    let scale = device.upload(&[1f32], &[1])?;
    device.run(Fp6Quantize::with_scales(x.view().reshape(&row)?, &scale, codes.view_mut().reshape(&row)?))?;
    answers([("code", &codes)], format)
}
