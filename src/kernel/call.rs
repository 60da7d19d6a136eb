//! Checks a call against a template's declaration, and works out which variant it needs.

use super::array::Strided;
use crate::{
    DType, Error, Group, Result, Target, TensorView,
    device::{self, RawArray, RawPeers, RawSymmetric},
    error::{one_of, require},
    ops::ROW_ALIGNMENT,
    template::{ArgumentType, Array, Bound, Extent, Form, Layout, Template, Value},
    view::DeviceId,
};

/// What a kernel is called with.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub enum Argument<'a> {
    /// For an `int32`, an `int64` or an `fp32`; and 0 or 1 for a `bool`.
    Int(i64),
    /// For an `fp32`.
    Float(f64),
    /// For a `Tensor` or a `View`.
    Tensor(TensorView<'a>),
    /// For `Peers`: a tensor of the group's [`zeros`](Group::zeros), or a part of one.
    Peers(&'a Group, TensorView<'a>),
    /// For a `Tensor` of four dimensions.
    Stack {
        /// Its first entry, which has three.
        first: TensorView<'a>,
        /// The number of entries.
        count: usize,
        /// Elements from one entry to the next.
        stride: usize,
    },
    /// For an optional tensor that is left out.
    Absent,
}

impl<'a> From<TensorView<'a>> for Argument<'a> {
    fn from(view: TensorView<'a>) -> Self {
        Self::Tensor(view)
    }
}

/// All that decides a variant. It is cheap to make: nothing is bound until its variant is missing.
#[derive(Clone, PartialEq, Eq, Hash)]
pub(super) struct Key {
    pub device: DeviceId,
    /// By parameter: what the caller or a tensor has set.
    given: Vec<Option<Value>>,
    /// By argument of format 1 that has a shape.
    layouts: Vec<Layout>,
    /// The autotuner's key, unless there is nothing to tune.
    pub tuning: Option<Vec<i64>>,
}

pub(super) struct Call {
    pub key: Key,
    /// What the entry of `template::entry` takes, but for a log.
    pub arguments: Vec<device::Argument>,
    /// A bit for each of those that the kernel may write.
    pub written: u128,
    /// For a kernel that waits for other ranks.
    pub max_blocks: usize,
}

/// A call, as its arguments are gone through.
struct Checker<'t> {
    template: &'t Template,
    target: Target,
    call: Call,
    /// By the header's extents: the value, and whose it is.
    extents: Vec<Option<(usize, &'t str)>>,
}

impl Call {
    /// `known` has the extents that a GEMM gives its epilogue.
    pub fn new(
        template: &Template,
        (device, target): (DeviceId, Target),
        arguments: &[Argument<'_>],
        settings: &[(&str, Value)],
        known: &[(&str, usize)],
    ) -> Result<Self> {
        let header = &template.header;
        require!(
            arguments.len() == header.arguments.len(),
            template.name(),
            "takes {} arguments ({}), not {}",
            header.arguments.len(),
            header.arguments.keys().cloned().collect::<Vec<_>>().join(", "),
            arguments.len()
        );
        let key =
            Key { device, given: given(template, settings)?, layouts: Vec::new(), tuning: None };
        let lowered = Vec::with_capacity(arguments.len() + 4);
        let call = Self { key, arguments: lowered, written: 0, max_blocks: usize::MAX };
        let of_gemm = |name| known.iter().find(|it| it.0 == name).map(|it| (it.1, "the GEMM"));
        let extents = header.extents.iter().map(of_gemm).collect();
        let mut checker = Checker { template, target, call, extents };
        for (index, ((name, declared), given)) in header.arguments.iter().zip(arguments).enumerate()
        {
            checker.admit(index, name, declared, *given)?;
        }
        let autotune = header.autotune.as_ref();
        if let Some(it) = autotune.filter(|it| it.is_left_open_by(settings.iter().map(|it| it.0))) {
            let mut values = Vec::new();
            it.buckets.iter().for_each(|name| checker.add_key(name, arguments, &mut values));
            for value in values.iter_mut().filter(|value| **value > 0) {
                *value = (*value as u64).next_power_of_two().try_into().unwrap_or(i64::MAX);
            }
            it.key.iter().for_each(|name| checker.add_key(name, arguments, &mut values));
            checker.call.key.tuning = Some(values);
        }
        Ok(checker.call)
    }

    pub fn bind<'a>(&self, template: &'a Template) -> Result<Bound<'a>> {
        let given = template.header.parameters.keys().zip(&self.key.given);
        let given = given.filter_map(|(name, value)| Some((name.clone(), value.clone()?)));
        let layouts = shaped(template).zip(&self.key.layouts);
        let layouts = layouts.map(|(name, &layout)| (Layout::parameter_of(name), layout.into()));
        template.bind(&given.chain(layouts).collect::<Vec<_>>())
    }
}

/// For the few short names of a header, this takes a fraction of the time of hashing one.
fn position<'a>(names: impl IntoIterator<Item = &'a String>, name: &str) -> Option<usize> {
    names.into_iter().position(|it| it == name)
}

/// By parameter, what `settings` say.
fn given(template: &Template, settings: &[(&str, Value)]) -> Result<Vec<Option<Value>>> {
    let parameters = &template.header.parameters;
    // The layouts come last among the parameters.
    let (mut given, settable) =
        (vec![None; parameters.len()], parameters.len() - shaped(template).count());
    for (name, value) in settings {
        let index = position(parameters.keys(), name).filter(|&index| index < settable);
        let index = index.ok_or_else(|| {
            let known = one_of(parameters.keys().take(settable));
            let known = if settable == 0 { "none" } else { &known };
            Error::argument(template.name(), format!("has no parameter {name:?}; it takes {known}"))
        })?;
        require!(given[index].replace(value.clone()).is_none(), name, "is set twice");
    }
    Ok(given)
}

/// The arguments that bring a layout.
fn shaped(template: &Template) -> impl Iterator<Item = &String> {
    let has_shape = |it: &ArgumentType| {
        matches!(it, ArgumentType::Elements { form: Form::Tensor | Form::Peers, .. })
    };
    template.header.arguments.iter().filter(move |it| has_shape(it.1)).map(|it| it.0)
}

impl<'t> Checker<'t> {
    fn admit(
        &mut self,
        index: usize,
        name: &'t str,
        declared: &ArgumentType,
        given: Argument<'_>,
    ) -> Result<()> {
        use ArgumentType::{Bool, Elements, Fp32, Int32, Int64};
        if declared.is_written() {
            self.call.written |= 1u128.unbounded_shl(self.call.arguments.len() as u32);
        }
        let lowered = match (declared, given) {
            (Int32, Argument::Int(value)) | (Bool, Argument::Int(value @ (0 | 1))) => {
                device::Argument::Int32(value.try_into().map_err(|_| {
                    Error::argument(name, format!("is an int32, which cannot hold {value}"))
                })?)
            }
            (Int64, Argument::Int(value)) => device::Argument::Int64(value),
            (Fp32, Argument::Int(value)) => device::Argument::Fp32(value as f32),
            (Fp32, Argument::Float(value)) => device::Argument::Fp32(value as f32),
            (Elements { form: Form::View, .. }, Argument::Tensor(view)) => {
                self.admit_elements(name, declared, &Strided::of(view))?;
                view.into()
            }
            (Elements { form: Form::Tensor, .. }, Argument::Tensor(view)) => {
                self.admit_elements(name, declared, &Strided::of(view))?;
                self.call.key.layouts.push(layout(self.template, view));
                device::Argument::Tensor(view.into())
            }
            (Elements { form: Form::Peers, .. }, Argument::Peers(group, view)) => {
                self.admit_elements(name, declared, &Strided::of(view))?;
                self.call.key.layouts.push(layout(self.template, view));
                let (copies, own) = (copies(name, group, view)?.copies, view.into());
                let [rank, ranks] = [group.rank(), group.size()].map(|it| it as u32);
                device::Argument::Peers(RawPeers { copies, rank, ranks, own })
            }
            (Elements { .. }, Argument::Stack { .. }) => {
                return Err(Error::argument(name, "may have 3 dimensions in format 1, not 4"));
            }
            (ArgumentType::Array(array), _) => {
                let tensor = match given {
                    Argument::Absent if array.is_optional => None,
                    Argument::Tensor(view) if !array.is_peers => Some(Strided::of(view)),
                    Argument::Peers(_, view) if array.is_peers => Some(Strided::of(view)),
                    Argument::Stack { first, count, stride } if !array.is_peers => {
                        Some(Strided::stacked(name, first, count, stride)?)
                    }
                    _ => return Err(mismatch(name, declared, given)),
                };
                if let Some(tensor) = &tensor {
                    self.admit_elements(name, declared, tensor)?;
                    self.admit_shape(name, array, tensor.shape())?;
                }
                self.push_array(index, array, tensor);
                return self.push_peers(name, given);
            }
            _ => return Err(mismatch(name, declared, given)),
        };
        self.call.arguments.push(lowered);
        Ok(())
    }

    fn admit_elements(
        &mut self,
        name: &str,
        declared: &ArgumentType,
        tensor: &Strided<'_>,
    ) -> Result<()> {
        let (device, view, dtype) = (self.call.key.device, tensor.view, tensor.view.dtype());
        require!(
            !declared.is_written() || !tensor.overlaps_itself(),
            name,
            "is written, so it must not overlap itself, as shape {:?} with strides {:?} does; declare it const if it is only read",
            tensor.shape(),
            tensor.strides()
        );
        require!(
            view.device == device
                || (device == DeviceId::Imaginary && self.template.header.is_epilogue),
            name,
            "must be on {device}, as the stream is, not on {}",
            view.device
        );
        require!(
            tensor.is_empty()
                || (view.address != 0 && view.address.is_multiple_of(dtype.size() as u64)),
            name,
            "must have an address that is a multiple of its elements' size, not {:#x}",
            view.address
        );
        let element = declared.element().unwrap_or_default();
        let Some(index) = position(self.template.header.parameters.keys(), element) else {
            let is_right = element == dtype.name() || element.parse::<DType>()? == dtype;
            require!(is_right, name, "must be {element}, not {dtype}");
            return Ok(());
        };
        let set = self.call.key.given[index].get_or_insert(dtype.into());
        require!(
            *set == dtype.into() || set.to_string().parse::<DType>().ok() == Some(dtype),
            name,
            "must be {set}, as {element} is in this call, not {dtype}"
        );
        Ok(())
    }

    /// The first tensor to have a named extent sets it.
    fn admit_shape(&mut self, name: &'t str, array: &Array, shape: &[usize]) -> Result<()> {
        let refuse = |why: String| {
            Error::argument(
                name,
                format!("must have the shape {}{why}, not {shape:?}", array.shape()),
            )
        };
        if shape.len() != array.extents.len() {
            return Err(refuse(String::new()));
        }
        let header = &self.template.header;
        for (extent, &given) in array.extents.iter().zip(shape) {
            match extent {
                Extent::Fixed(fixed) if *fixed as usize != given => {
                    return Err(refuse(String::new()));
                }
                Extent::Any | Extent::Fixed(_) => {}
                Extent::Named(own) => {
                    if let Some(index) = position(&header.extents, own) {
                        let (set, owner) = *self.extents[index].get_or_insert((given, name));
                        if set != given {
                            return Err(refuse(format!(", where {own} is {set} as in {owner}")));
                        }
                    } else if let Some(index) = position(header.parameters.keys(), own) {
                        let set = self.call.key.given[index].get_or_insert(given.into());
                        if *set != given.into() {
                            return Err(refuse(format!(", where {own} is {set} in this call")));
                        }
                    }
                }
            }
        }
        Ok(())
    }

    fn push_array(&mut self, index: usize, array: &Array, tensor: Option<Strided<'_>>) {
        let absent = RawArray {
            map_steps: [-1; 2],
            rank: array.extents.len() as u32,
            ..RawArray::default()
        };
        let mut raw = tensor.map_or(absent, |tensor| tensor.raw());
        let map = self.template.is_mapped(index, self.target).then(|| {
            let (map, steps) = tensor?.map()?;
            raw.map_steps = steps;
            Some(map)
        });
        self.call.arguments.push(device::Argument::Array(raw));
        self.call.arguments.extend(map.map(device::Argument::TensorMap));
    }

    fn push_peers(&mut self, name: &str, given: Argument<'_>) -> Result<()> {
        let Argument::Peers(group, view) = given else { return Ok(()) };
        let pad = group.signal_pad().ok_or_else(|| not_symmetric(name))?;
        let copies = RawSymmetric { span: view.span() as u64, ..copies(name, group, view)? };
        let numbers = [group.rank(), group.size(), group.deadline().as_millis() as usize];
        self.call.arguments.extend([
            device::Argument::from(copies),
            pad.into(),
            group.status_view().into(),
        ]);
        self.call.arguments.extend(numbers.map(device::Argument::from));
        if self.template.uses.has("peers") {
            self.call.max_blocks = self.call.max_blocks.min(group.max_blocks());
        }
        Ok(())
    }

    /// The value of an extent or an integer, or a tensor's shape.
    fn add_key(&self, name: &str, arguments: &[Argument<'_>], values: &mut Vec<i64>) {
        let header = &self.template.header;
        let extents = |view: TensorView<'_>| view.extents().map(|it| it as i64);
        if let Some(index) = header.extents.get_index_of(name) {
            return values.push(self.extents[index].map_or(0, |it| it.0 as i64));
        }
        match header.arguments.get_index_of(name).map(|index| arguments[index]) {
            Some(Argument::Int(value)) => values.push(value),
            Some(Argument::Tensor(view)) => values.extend(extents(view)),
            Some(Argument::Stack { first, count, .. }) => {
                values.extend([count as i64].into_iter().chain(extents(first)));
            }
            _ => values.push(-1),
        }
    }
}

/// The tile header masks a row's end as it runs, so for a template that does not read its layouts
/// no length makes a variant.
fn layout(template: &Template, view: TensorView<'_>) -> Layout {
    let ([batch_step, row_step, step], [.., columns]) = (view.steps(), view.extents());
    let is_whole = |count: usize| (count * view.dtype().size()).is_multiple_of(ROW_ALIGNMENT);
    // A single row counts as more of its kind would, unless its stride is arbitrary.
    let has_whole_pitch = || view.strides().iter().rev().skip(1).all(|&it| is_whole(it));
    let is_aligned = view.address.is_multiple_of(ROW_ALIGNMENT as u64)
        && is_whole(batch_step)
        && is_whole(row_step)
        && (is_whole(columns) || (!template.uses.reads_layouts && has_whole_pitch()));
    let is_dense = step == 1 || (columns == 1 && view.strides().last().is_none_or(|&it| it == 1));
    if view.is_empty() || (is_dense && is_aligned) {
        Layout::Aligned
    } else if step == 1 || columns == 1 {
        Layout::Contiguous
    } else {
        Layout::Strided
    }
}

fn copies(name: &str, group: &Group, view: TensorView<'_>) -> Result<RawSymmetric> {
    group.check()?;
    let nodes = group.nodes();
    require!(nodes == 1, name, "must be of a group on one node, not on {nodes}");
    match group.locate(&view) {
        Some(located) => Ok(located.raw),
        None if view.is_empty() => Ok(RawSymmetric::default()),
        None => Err(not_symmetric(name)),
    }
}

fn not_symmetric(name: &str) -> Error {
    Error::argument(name, "must lie in a tensor of the group's zeros, on one node")
}

fn mismatch(name: &str, declared: &ArgumentType, given: Argument<'_>) -> Error {
    let wanted = match declared {
        _ if declared.is_peers() => "a tensor with its group's peers",
        ArgumentType::Elements { .. } | ArgumentType::Array(_) => "a tensor",
        ArgumentType::Fp32 => "a number",
        ArgumentType::Bool => "true or false",
        _ => "a whole number",
    };
    let given = match given {
        Argument::Int(value) => value.to_string(),
        Argument::Float(value) => format!("{value:?}"),
        Argument::Tensor(_) | Argument::Stack { .. } => "a plain tensor".into(),
        Argument::Peers(..) => "a tensor with its peers".into(),
        Argument::Absent => "left out".into(),
    };
    Error::argument(name, format!("must be {wanted}, not {given}"))
}
