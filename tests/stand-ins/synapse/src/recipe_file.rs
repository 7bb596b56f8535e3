//! A recipe on disk: its blueprint as words, then their hash.

use std::hash::{DefaultHasher, Hasher};

use crate::array::Form;
use crate::dtype::DType;
use crate::graph::{Blueprint, Node, Operand, Place};

fn hash(bytes: &[u8]) -> [u8; 8] {
    let mut hasher = DefaultHasher::new();
    hasher.write(bytes);
    hasher.finish().to_le_bytes()
}

pub fn encode(plan: &Blueprint) -> Vec<u8> {
    let mut file = Writer(Vec::new());
    file.words(&[plan.device_type as usize, plan.operands.len(), plan.nodes.len()]);
    for Operand { name, form, place } in &plan.operands {
        let (section, offset) = place.map_or((0, 0), |place| (place.section, place.offset as usize));
        file.words(&[form.dtype as usize, section, offset]).words(&form.sizes).bytes(name.as_bytes());
    }
    for Node { guid, params, inputs, outputs, blockers } in &plan.nodes {
        file.bytes(guid.as_bytes()).bytes(params).words(inputs).words(outputs).words(blockers);
    }
    file.0.extend(hash(&file.0));
    file.0
}

/// `None` unless `encode` wrote exactly this.
pub fn decode(file: &[u8]) -> Option<Blueprint> {
    let (body, _) = file.split_last_chunk().filter(|(body, expected)| hash(body) == **expected)?;
    let mut file = Reader(body);
    let [device_type, operands, nodes] = file.words()?.try_into().ok()?;
    let operands = (0..operands).map(|_| {
        let [dtype, section, offset] = file.words()?.try_into().ok()?;
        let form = Form { dtype: DType::from_code(dtype as _)?, sizes: file.words()? };
        let place = (section != 0).then_some(Place { section, offset: offset as u64 });
        Some(Operand { name: file.text()?, form, place })
    });
    let operands = operands.collect::<Option<_>>()?;
    let nodes = (0..nodes).map(|_| {
        let (guid, params) = (file.text()?, file.bytes()?.into());
        Some(Node { guid, params, inputs: file.words()?, outputs: file.words()?, blockers: file.words()? })
    });
    Some(Blueprint { device_type: device_type as _, operands, nodes: nodes.collect::<Option<_>>()? })
}

struct Writer(Vec<u8>);

impl Writer {
    fn bytes(&mut self, bytes: &[u8]) -> &mut Self {
        self.0.extend(bytes.len().to_le_bytes().iter().chain(bytes));
        self
    }

    fn words(&mut self, words: &[usize]) -> &mut Self {
        self.bytes(&words.iter().flat_map(|word| word.to_le_bytes()).collect::<Vec<_>>())
    }
}

struct Reader<'a>(&'a [u8]);

impl Reader<'_> {
    fn bytes(&mut self) -> Option<&[u8]> {
        let (len, rest) = self.0.split_first_chunk()?;
        self.0 = rest;
        self.0.split_off(..usize::from_le_bytes(*len))
    }

    fn words(&mut self) -> Option<Vec<usize>> {
        Some(self.bytes()?.as_chunks().0.iter().map(|&word| usize::from_le_bytes(word)).collect())
    }

    fn text(&mut self) -> Option<String> {
        String::from_utf8(self.bytes()?.into()).ok()
    }
}
