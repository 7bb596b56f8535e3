//! Cases in the words of other libraries: a layer with its backward pass, run through the public ops.

use kernary_core::backend::{OpDef, Slot};
use kernary_core::ops::{
    Fp6Quantize, Swiglu, SwigluBackward, cross_entropy, layer_norm, layer_norm_backward, rms_norm,
    rms_norm_backward,
};
use kernary_core::{Call, DType, Device, Layout, Tensor};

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
        "swiglu" => swiglu,
        "cross_entropy" => cross_entropy,
        "lamb" => optimizer_form::lamb,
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

fn swiglu(device: &Device, fields: &mut Fields<'_>) -> Step<Vec<Answer>> {
    let (gate, up) = (fields.input("gate")?.upload(device)?, fields.input("up")?.upload(device)?);
    let [dy] = upload(device, fields, ["dy"])?;
    fields.finish()?;
    let like_gate = || device.zeros(gate.layout());
    let mut y = like_gate()?;
    device.run(Swiglu::new(&gate, &up, &mut y))?;
    let Some(dy) = dy else { return answers([("y", &y)], gate.dtype()) };
    let (mut dgate, mut dup) = (like_gate()?, like_gate()?);
    device.run(SwigluBackward::new(&gate, &up, &dy, &mut dgate, &mut dup))?;
    answers([("y", &y), ("dgate", &dgate), ("dup", &dup)], gate.dtype())
}

fn cross_entropy(device: &Device, fields: &mut Fields<'_>) -> Step<Vec<Answer>> {
    use cross_entropy::*;
    let is_per_row = fields.options.0.get("reduction").is_some_and(|reduction| reduction == "none");
    let options =
        [REDUCTION, IGNORE_INDEX, LABEL_SMOOTHING, SOFTCAP, LOGIT_SCALE].map(|slot| (slot.name(), slot));
    let options = Settings::read(fields, &[options.as_slice(), &[("lse_square_scale", Z_LOSS)]].concat())?;
    let (x, target) = (fields.input("x")?.upload(device)?, fields.input("target")?.upload(device)?);
    let [class_weight] = upload(device, fields, ["class_weight"])?;
    // Other libraries give the loss, and so take its gradient, in the dtype of the logits.
    let dy = fields.optional("dy")?.map(|dy| dy.cast(DType::F32).upload(device)).transpose()?;
    fields.finish()?;
    let loss = device.zeros(Layout::new(DType::F32, if is_per_row { target.shape() } else { &[] })?)?;
    let pass = Pass::new(&OP, &options).input(LOGITS, &x).input(LABELS, &target).input(DLOSS, &dy);
    pass.input(CLASS_WEIGHT, &class_weight)
        .output(LOSS, "y", &loss)
        .output(DLOGITS, "dx", &x)
        .run(device, x.dtype())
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
