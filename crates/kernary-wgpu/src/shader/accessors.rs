//! Each tensor's bindings, and the functions that touch them. WGSL has no generics and naga takes no pointer to a
//! binding, so these are generated. `tensor.wgsl` describes them, and has the arithmetic.

use std::fmt;

use kernary_core::DType;

use super::{Code, File, emit};
use crate::dispatch::{Access, Binding, Dispatch, Tensor};
use crate::wgsl;

const AT: &str = "row: u32, column: u32";

/// A dtype that shaders compute with. Tensors of any other only have accessors for their bits.
#[derive(Clone, Copy)]
pub(crate) enum Format {
    F32,
    F16,
    Bf16,
    U8,
}

impl Format {
    pub fn of(dtype: DType) -> Option<Self> {
        [Self::F32, Self::F16, Self::Bf16, Self::U8].into_iter().find(|format| format.parts().0 == dtype)
    }

    fn parts(self) -> (DType, &'static File) {
        match self {
            Self::F32 => (DType::F32, &wgsl::format::F32),
            Self::F16 => (DType::F16, &wgsl::format::F16),
            Self::Bf16 => (DType::Bf16, &wgsl::format::BF16),
            Self::U8 => (DType::U8, &wgsl::format::U8),
        }
    }
}

/// How the names of its file's functions end.
impl fmt::Display for Format {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.parts().0.fmt(f)
    }
}

fn dtype_of(tensor: &Tensor) -> DType {
    tensor.matrix.map_or(DType::F32, |matrix| matrix.dtype)
}

/// The files that the accessors of `tensor` call.
pub(super) fn imports(tensor: &Tensor) -> impl Iterator<Item = &'static File> {
    let stripes = (tensor.access == Access::Stripes).then_some(&wgsl::team::STRIPES);
    [Some(&wgsl::TENSOR), Format::of(dtype_of(tensor)).map(|format| format.parts().1), stripes]
        .into_iter()
        .flatten()
}

/// The first of the tensor's bindings has the number `first`.
pub(super) fn define(code: &mut Code, dispatch: &Dispatch, tensor: &Tensor, binding: Binding, first: usize) {
    let (t, dtype) = (&*tensor.name, dtype_of(tensor));
    emit!(code, "const HAS_{} = {};", t.to_uppercase(), tensor.matrix.is_some());
    emit!(code, "var<private> {t}: Tensor;");
    let shares_words = dtype.size() < 4 && tensor.matrix.is_some_and(|matrix| matrix.is_written());
    let mut accessors = Accessors { code, t, size: dtype.size(), shares_words, next_binding: first };
    match (tensor.access, binding) {
        (Access::Elements, _) => accessors.elements(binding),
        (Access::Quads, _) => accessors.quads(binding),
        (Access::Stripes, Binding::Quads) if dispatch.is_paired() && dtype.size() == 2 => accessors.pairs(),
        (Access::Stripes, _) => {
            accessors.quads(binding);
            accessors.stripes(binding, dispatch.is_full());
        }
    }
    if let Some(format) = Format::of(dtype) {
        accessors.values(tensor.access, format);
    }
}

struct Accessors<'a> {
    code: &'a mut Code,
    /// The tensor's name.
    t: &'a str,
    /// Of an element, in bytes.
    size: usize,
    /// Whether a word that it writes may hold another thread's or tensor's element.
    shares_words: bool,
    next_binding: usize,
}

impl Accessors<'_> {
    fn bind(&mut self, kind: &str, element: &str) {
        let Self { code, t, next_binding, .. } = self;
        emit!(
            code,
            "@group(0) @binding({next_binding}) var<storage, read_write> {t}_{kind}: array<{element}>;"
        );
        *next_binding += 1;
    }

    /// Defines `VERB_TENSOR`.
    fn function(&mut self, verb: &str, parameters: &str, result: Option<&str>, body: impl FnOnce(&mut Code)) {
        let result = result.map(|result| format!(" -> {result}")).unwrap_or_default();
        self.code.open(format_args!("fn {verb}_{}({parameters}){result}", self.t));
        body(self.code);
        self.code.close();
    }

    fn returning(&mut self, verb: &str, parameters: &str, result: &str, value: impl fmt::Display) {
        self.function(verb, parameters, Some(result), |code| emit!(code, "return {value};"));
    }

    /// A function of a row, a column and a `value` to put there.
    fn writing(&mut self, verb: &str, value: &str, body: impl FnOnce(&mut Code)) {
        self.function(verb, &format!("{AT}, {value}"), None, body);
    }

    fn elements(&mut self, binding: Binding) {
        let t = self.t;
        if binding == Binding::None {
            self.returning("bits", AT, "u32", "0u");
            self.writing("set_bits", "bits: u32", |_| {});
        } else {
            self.words();
        }
        self.function("index", "row: u32", Some("vec2u"), |code| {
            emit!(code, "let low = bits_{t}(row, 0u);");
            emit!(code, "if {t}.width == 2u {{ return vec2(low, bits_{t}(row, 1u)); }}");
            emit!(code, "return sign_extended(low);");
        });
    }

    fn words(&mut self) {
        let Self { t, size, shares_words, .. } = *self;
        self.bind("words", if shares_words { "atomic<u32>" } else { "u32" });
        let word = format!("{t}_words[element / {}u]", 4 / size);
        self.function("bits", AT, Some("u32"), |code| {
            let word = if shares_words { &format!("atomicLoad(&{word})") } else { &word };
            emit!(code, "let element = element_of({t}, row, column);");
            emit!(code, "return out_of_word({word}, element, {size}u);");
        });
        self.writing("set_bits", "bits: u32", |code| {
            emit!(code, "let element = element_of({t}, row, column);");
            if shares_words {
                emit!(code, "atomicAnd(&{word}, ~into_word(~0u, element, {size}u));");
                emit!(code, "atomicOr(&{word}, into_word(bits, element, {size}u));");
            } else {
                emit!(code, "{word} = bits;");
            }
        });
    }

    /// The quad that starts at an element, in one access.
    fn whole_quads(&mut self) {
        let (t, lanes) = (self.t, &"xyzw"[..self.size]);
        self.bind("quads", &if self.size == 1 { "u32".into() } else { format!("vec{}u", self.size) });
        let zeros = ", 0u".repeat(4 - self.size);
        self.returning(
            "quad_of",
            "element: u32",
            "vec4u",
            format_args!("vec4u({t}_quads[element / 4u]{zeros})"),
        );
        self.function("set_quad_of", "element: u32, words: vec4u", None, |code| {
            emit!(code, "{t}_quads[element / 4u] = words.{lanes};");
        });
    }

    fn quads(&mut self, binding: Binding) {
        let Self { t, size, .. } = *self;
        let (is_whole, has_words) = match binding {
            Binding::None => (None, false),
            Binding::Quads => (Some("contains"), false),
            Binding::QuadsAndWords => (Some("is_whole_quad"), true),
            Binding::Words => (None, true),
        };
        if is_whole.is_some() {
            self.whole_quads();
        }
        if has_words {
            self.words();
        }
        // Element by element. The loop is not worth its size unrolled.
        let each_lane = |code: &mut Code, statement: String| {
            code.line("// Iterations: 4");
            code.open(format_args!(
                "for (var rest = lanes_within({t}, row, column); rest != 0u; rest &= rest - 1u)"
            ));
            code.line("let lane = firstTrailingBit(rest);");
            code.line(statement);
            code.close();
        };
        let or_else = if has_words { "return;" } else { "" };
        let element = format!("element_of({t}, row, column)");
        self.function("fetch", AT, Some("vec4u"), |code| {
            code.line("var words = vec4u();");
            if let Some(test) = is_whole {
                let then = if has_words { "return" } else { "words =" };
                emit!(code, "if {test}({t}, row, column) {{ {then} quad_of_{t}({element}); }}");
            }
            if has_words {
                each_lane(code, format!("words |= into_quad(bits_{t}(row, column + lane), lane, {size}u);"));
            }
            code.line("return words;");
        });
        self.writing("put", "words: vec4u", |code| {
            if let Some(test) = is_whole {
                emit!(code, "if {test}({t}, row, column) {{ set_quad_of_{t}({element}, words); {or_else} }}");
            }
            if has_words {
                each_lane(
                    code,
                    format!("set_bits_{t}(row, column + lane, out_of_quad(words, lane, {size}u));"),
                );
            }
        });
    }

    fn stripe_functions(&mut self, fetch: impl FnOnce(&mut Code), put: impl FnOnce(&mut Code)) {
        self.function("fetch_stripe", "row: u32, first: u32", Some("Held"), |code| {
            code.line("var held: Held;");
            fetch(code);
            code.line("return held;");
        });
        self.function("put_stripe", "row: u32, first: u32, held: Held", None, put);
    }

    fn stripes(&mut self, binding: Binding, is_full: bool) {
        let t = self.t;
        let element = |row: &str| format!("element_of({t}, {row}, column_of(first, k))");
        // Away from the ends of a row, one test serves all of a member's quads.
        let each_quad = |code: &mut Code, whole: String, checked: String| {
            if binding != Binding::QuadsAndWords {
                return code.unrolled("HELD", checked);
            }
            for (head, statement) in
                [(&*format!("if are_whole_quads({t}, row, first)"), whole), ("else", checked)]
            {
                code.open(head);
                code.unrolled("HELD", statement);
                code.close();
            }
        };
        let fetch = |code: &mut Code| {
            let whole = |row| format!("held[k] = quad_of_{t}({});", element(row));
            if is_full && binding == Binding::Quads {
                emit!(code, "let nearest = min(row, {t}.rows - 1u);");
                code.unrolled("HELD", whole("nearest"));
            } else {
                each_quad(code, whole("row"), format!("held[k] = fetch_{t}(row, column_of(first, k));"));
            }
        };
        self.stripe_functions(fetch, |code| {
            let whole = format!("set_quad_of_{t}({}, held[k]);", element("row"));
            each_quad(code, whole, format!("put_{t}(row, column_of(first, k), held[k]);"));
        });
    }

    /// Stripes of a 16-bit tensor whose rows start and end on multiples of eight elements: two quads move at once.
    fn pairs(&mut self) {
        let t = self.t;
        self.bind("pairs", "vec4u");
        self.function("fetch", AT, Some("vec4u"), |code| {
            code.line("var words = vec4u();");
            emit!(code, "if contains({t}, row, column) {{ words = {t}_pairs[pair_of({t}, row, column)]; }}");
            code.line("return select(words, words.zwxy, column % 8u == 4u);");
        });
        let is_inside = format!("has_quad({t}, column_of(first, 2u * k))");
        let fetch = |code: &mut Code| {
            emit!(code, "let own = pair_of({t}, min(row, {t}.rows - 1u), column_of(first, 0u));");
            code.open_unrolled("PAIRS");
            emit!(code, "if {is_inside} {{ held[2u * k] = {t}_pairs[own + k * TEAM]; }}");
            code.line("held[2u * k + 1u] = held[2u * k].zwxy;");
            code.close();
        };
        self.stripe_functions(fetch, |code| {
            code.open_unrolled("PAIRS");
            code.line("let words = vec4(held[2u * k].xy, held[2u * k + 1u].xy);");
            let pair = format_args!("{t}_pairs[pair_of({t}, row, column_of(first, 2u * k))]");
            emit!(code, "if row < {t}.rows && {is_inside} {{ {pair} = words; }}");
            code.close();
        });
    }

    /// The accessors that convert.
    fn values(&mut self, access: Access, format: Format) {
        let t = self.t;
        if access == Access::Elements {
            self.returning("get", AT, "f32", format_args!("unpack_{format}(vec4(bits_{t}(row, column))).x"));
            return self.writing("set", "value: f32", |code| {
                emit!(code, "set_bits_{t}(row, column, pack_{format}(vec4(value)).x);");
            });
        }
        self.returning("load", AT, "vec4f", format_args!("unpack_{format}(fetch_{t}(row, column))"));
        self.returning("unpack_as", "words: vec4u", "vec4f", format_args!("unpack_{format}(words)"));
        self.returning("pack_as", "values: vec4f", "vec4u", format_args!("pack_{format}(values)"));
        self.returning("round_as", "values: vec4f", "vec4f", format_args!("round_{format}(values)"));
        if access == Access::Quads {
            self.writing("store", "values: vec4f", |code| {
                emit!(code, "put_{t}(row, column, pack_{format}(values));")
            });
        }
    }
}
