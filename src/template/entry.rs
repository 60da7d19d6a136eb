//! The C++ around a body of format 2: its parameters before it, and after it what calls it.
//!
//! `kernel::call` passes the arguments that [`Bound::entry`] declares, in the same order.

use serde_json::json;

use super::{ArgumentType, Array, Bound, Extent, MAX_RANK, Value, value::Kind};
use crate::Target;

const LANGUAGE: &str = "::ws_internal::language";
/// Messages and the emulator take it for one of the language's own files.
const ENTRY: &str = "#line 1 \"language/entry.cuh\"";

fn joined(items: impl IntoIterator<Item = String>) -> String {
    Vec::from_iter(items).join(", ")
}

/// Bitcode for AMD does not keep the names of a kernel's arguments.
pub(super) fn names_for_emulator<'a>(names: impl Iterator<Item = &'a str>) -> String {
    let names = Vec::from_iter(names).join(" ");
    format!(
        "\n#ifdef WS_EMULATED\nextern \"C\" __attribute__((device, used)) const char ws_arguments[] = \"{names}\";\n#endif\n"
    )
}

impl Bound<'_> {
    /// What the headers of templates/language/ are rendered with.
    pub(super) fn language_values(&self, target: Target) -> serde_json::Value {
        let (header, uses) = (&self.template.header, &self.template.uses);
        let first = header.arguments.values().find_map(|it| self.dtype(it.element()?));
        let has_peers = header.arguments.values().any(ArgumentType::is_peers);
        let headers = (uses.headers())
            .chain(has_peers.then_some("peers"))
            .chain(header.is_epilogue.then_some("fragment"));
        json!({
            "target": target.name(),
            "vendor": target.vendor(),
            "threads": self.threads(target),
            "longest_run": if first.is_some_and(|it| it.size() <= 2) { 8 } else { 4 },
            "shared_limit": target.shared_bytes(),
            "uses": {
                "headers": Vec::from_iter(headers),
                "names": Vec::from_iter(uses.functions()),
                "vendor_code": header.targets.is_some(),
            },
        })
    }

    /// `body` in the namespace that hides all but the language from it.
    pub(super) fn enclosed(&self, body: &str) -> String {
        let header = &self.template.header;
        let constants = String::from_iter(self.values.iter().map(|(name, value)| {
            let parameter = &header.parameters[name];
            match (parameter.kind, value) {
                (Kind::Dtype, dtype) => format!("using {name} = {dtype};\n"),
                (Kind::Choice, chosen) => {
                    let words = parameter.one_of.iter().flatten();
                    let members = joined(words.map(|it| format!("{it} = {}", it == chosen)));
                    format!(
                        "struct ws_{name} {{ bool {members}; }};\nconstexpr ws_{name} {name}{{}};\n"
                    )
                }
                (_, &Value::Int(number)) if i32::try_from(number).is_err() => {
                    format!("constexpr int64 {name} = {}ull;\n", number as u64)
                }
                (kind, _) => {
                    let ty = if kind == Kind::Int { "int" } else { "bool" };
                    format!("constexpr {ty} {name} = {value};\n")
                }
            }
        }));
        let declared = header.arguments.iter().map(|(name, argument)| match argument {
            ArgumentType::Array(array) => format!("const {}& {name}", self.class_of(array)),
            ArgumentType::Int32 => format!("int {name}"),
            ArgumentType::Int64 => format!("long long {name}"),
            ArgumentType::Bool => format!("bool {name}"),
            _ => format!("float {name}"),
        });
        let declared =
            declared.chain(header.extents.iter().map(|it| format!("const long long {it}")));
        let opening = if header.is_epilogue {
            let up = if header.gated { "up" } else { "" };
            let own = format!(
                "const ws_Sums& acc, const ws_Sums& {up}, const ws_Rows& rows, const ws_Columns& columns, const int group"
            );
            format!(
                "WS_EPILOGUE template <class ws_Sums, class ws_Rows, class ws_Columns> WS_INLINE auto ws_body({})",
                joined([own].into_iter().chain(declared))
            )
        } else {
            format!("WS_KERNEL WS_INLINE void ws_body({})", joined(declared))
        };
        format!(
            "#include \"language/language.cuh\"\nnamespace tile::kernel {{\n{constants}#define {opening}\n#line 1\n{body}\n{ENTRY}\n}}\n"
        )
    }

    /// The kernel itself.
    pub(super) fn entry(&self, target: Target) -> String {
        let template = self.template;
        let mut raw = Vec::new();
        for (index, (name, argument)) in template.header.arguments.iter().enumerate() {
            raw.push(self.declare(name, argument, false));
            if template.is_mapped(index, target) {
                raw.push(format!("const __grid_constant__ TensorMap ws_map_{name}"));
            }
            if argument.is_peers() {
                raw.push(format!(
                    "const __grid_constant__ Symmetric ws_copies_{name}, const __grid_constant__ Symmetric ws_pads_{name}, const View<uint64> ws_status_{name}, const int ws_rank_{name}, const int ws_ranks_{name}, const int ws_deadline_{name}"
                ));
            }
        }
        let mut opening = String::new();
        if template.header.starts_early() {
            opening += &format!("  {LANGUAGE}::start_early();\n");
        }
        if template.uses.has("report") {
            raw.push("const ::ws_internal::View<::ws_internal::uint8> ws_log".into());
            opening += &format!("  {LANGUAGE}::open_log(ws_log.data);\n");
        }
        let raw = joined(raw);
        let names = raw.split(", ").filter_map(|declared| declared.rsplit(' ').next());
        names_for_emulator(names)
            + &format!(
                "namespace ws_internal::entry {{\nextern \"C\" __global__ void __launch_bounds__({}) {}({}) {{\n{opening}  ::tile::kernel::ws_body({});\n}}\n}}\n",
                self.threads(target),
                template.name(),
                raw,
                joined(self.passed(target)),
            )
    }

    /// What gemm/user_epilogue.cuh calls.
    pub(super) fn epilogue_function(&self, target: Target) -> String {
        let header = &self.template.header;
        let members =
            header.arguments.iter().map(|(name, it)| self.declare(name, it, true) + ";\n");
        let own = "ws_acc, ws_up, ws_rows, ws_columns, ws_group".to_owned();
        format!(
            "struct UserEpilogue {{\nstatic constexpr bool ws_IS_GATED = {};\n{}template <class Sums, class Rows, class Columns>\nWS_INLINE auto operator()(const Sums& ws_acc, const Sums& ws_up, const Rows& ws_rows, const Columns& ws_columns, int ws_group) const {{\n  return ::tile::kernel::ws_body({});\n}}\n}};\n",
            header.gated,
            String::from_iter(members),
            joined([own].into_iter().chain(self.passed(target))),
        )
    }

    fn class_of(&self, array: &Array) -> String {
        let dtype = self.dtype(&array.element).map_or("void", |it| it.name());
        let dtype = if dtype == "bool" { dtype.into() } else { format!("::tile::{dtype}") };
        let class = if array.is_peers { "Peers" } else { "Tensor" };
        let qualifier = if array.is_const { "const " } else { "" };
        format!("{LANGUAGE}::{class}<{qualifier}{dtype}, {}>", array.extents.len())
    }

    /// The body's arguments, from those that the host passes.
    fn passed(&self, target: Target) -> impl Iterator<Item = String> {
        let header = &self.template.header;
        let arguments =
            header.arguments.iter().enumerate().map(move |(index, (name, argument))| {
                let Some(array) = argument.array() else { return name.clone() };
                let is_mapped = self.template.is_mapped(index, target);
                let map = if is_mapped { format!("&ws_map_{name}") } else { "nullptr".into() };
                let extent = |(axis, extent): (usize, &Extent)| match extent {
                    Extent::Fixed(number) if !array.is_optional => format!("{number}ll"),
                    Extent::Named(name) if !array.is_optional => self.extent(name),
                    _ => shape_of(name, array, axis),
                };
                let extents = array.extents.iter().enumerate().map(extent);
                let (class, tensor) =
                    (self.class_of(array), joined([name.clone(), map].into_iter().chain(extents)));
                if !array.is_peers {
                    return format!("{class}({tensor})");
                }
                let ranks = format!("ws_rank_{name}, ws_ranks_{name}");
                let link =
                    format!("ws_pads_{name}, ws_status_{name}.data, {ranks}, ws_deadline_{name}");
                format!("{class}{{ {{{tensor}}}, {ranks}, ws_copies_{name}, {{{link}}} }}")
            });
        arguments.chain(header.extents.iter().map(|name| self.extent(name)))
    }

    /// Every tensor gets the same expression, so that their masks are worked out once.
    fn extent(&self, wanted: &str) -> String {
        if let Some(value) = self.values.get(wanted) {
            return format!("{value}ll");
        }
        let mut optional = Vec::new();
        for (name, array) in self.template.header.arrays() {
            let is_wanted = |it: &Extent| matches!(it, Extent::Named(name) if name == wanted);
            match array.extents.iter().position(is_wanted) {
                Some(axis) if !array.is_optional => return shape_of(name, array, axis),
                axis => optional.extend(axis.map(|axis| shape_of(name, array, axis))),
            }
        }
        // Each of these is the extent, or zero.
        optional.join(" | ")
    }
}

fn shape_of(name: &str, array: &Array, axis: usize) -> String {
    format!("{name}.shape[{}]", MAX_RANK - array.extents.len() + axis)
}
