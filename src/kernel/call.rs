//! Checks a call against a template's declaration, and works out which variant it needs.

use crate::{
    DType, Error, Group, Result, Stream, TensorView,
    device::{self, RawPeers},
    error::{one_of, require},
    ops::ROW_ALIGNMENT,
    template::{ArgumentType, Bound, Form, Layout, Template, Value},
    view::DeviceId,
};

/// What a kernel is called with.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub enum Argument<'a> {
    /// For an `int32`, an `int64` or an `fp32`.
    Int(i64),
    /// For an `fp32`.
    Float(f64),
    /// For a `Tensor` or a `View`.
    Tensor(TensorView<'a>),
    /// For `Peers`: a tensor of the group's [`zeros`](Group::zeros), or a part of one.
    Peers(&'a Group, TensorView<'a>),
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
    /// By parameter: what the caller or a tensor's type has set.
    given: Vec<Option<Value>>,
    /// By argument that has a shape.
    layouts: Vec<Layout>,
    /// The autotuner's key, unless there is nothing to tune.
    pub tuning: Option<Vec<i64>>,
}

pub(super) struct Call {
    pub key: Key,
    pub arguments: Vec<device::Argument>,
}

impl Call {
    pub fn new(
        template: &Template,
        stream: &Stream,
        arguments: &[Argument<'_>],
        settings: &[(&str, Value)],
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
        let mut key = Key {
            device: stream.device().facts().id,
            given: vec![None; header.parameters.len()],
            layouts: Vec::new(),
            tuning: None,
        };
        // The layouts come last among the parameters.
        let settable = header.parameters.len() - shaped(template).count();
        for (name, value) in settings {
            let index = header.parameters.get_index_of(*name).filter(|&index| index < settable);
            let index = index.ok_or_else(|| {
                let known = one_of(header.parameters.keys().take(settable));
                let known = if settable == 0 { "none" } else { &known };
                Error::argument(
                    template.name(),
                    format!("has no parameter {name:?}; it takes {known}"),
                )
            })?;
            require!(key.given[index].replace(value.clone()).is_none(), name, "is set twice");
        }

        let lower = |((name, declared), given): ((&String, _), &Argument<'_>)| {
            key.admit(template, name, declared, *given)
        };
        let lowered = header.arguments.iter().zip(arguments).map(lower).collect::<Result<_>>()?;
        let autotune = header.autotune.as_ref();
        key.tuning =
            autotune.filter(|it| it.is_left_open_by(settings.iter().map(|it| it.0))).map(|it| {
                let mut values = Vec::new();
                for index in it.key.iter().filter_map(|name| header.arguments.get_index_of(name)) {
                    match arguments[index] {
                        Argument::Int(value) => values.push(value),
                        Argument::Tensor(view) => values.extend(view.extents().map(|it| it as i64)),
                        _ => {}
                    }
                }
                values
            });
        Ok(Self { key, arguments: lowered })
    }

    pub fn bind<'a>(&self, template: &'a Template) -> Result<Bound<'a>> {
        let given = template.header.parameters.keys().zip(&self.key.given);
        let given = given.filter_map(|(name, value)| Some((name.clone(), value.clone()?)));
        let layouts = shaped(template).zip(&self.key.layouts);
        let layouts = layouts.map(|(name, &layout)| (Layout::parameter_of(name), layout.into()));
        template.bind(&given.chain(layouts).collect::<Vec<_>>())
    }
}

/// The arguments that bring a layout.
fn shaped(template: &Template) -> impl Iterator<Item = &String> {
    let has_shape = |it: &ArgumentType| {
        matches!(it, ArgumentType::Elements { form: Form::Tensor | Form::Peers, .. })
    };
    template.header.arguments.iter().filter(move |it| has_shape(it.1)).map(|it| it.0)
}

impl Key {
    fn admit(
        &mut self,
        template: &Template,
        name: &str,
        declared: &ArgumentType,
        given: Argument<'_>,
    ) -> Result<device::Argument> {
        use ArgumentType::{Elements, Fp32, Int32, Int64};
        if let (
            Elements { is_const: false, .. },
            Argument::Tensor(view) | Argument::Peers(_, view),
        ) = (declared, given)
        {
            let repeats = |(&extent, &stride): (&usize, &usize)| extent > 1 && stride == 0;
            require!(
                view.is_empty() || !view.shape().iter().zip(view.strides()).any(repeats),
                name,
                "is written, so it must not overlap itself, as shape {:?} with strides {:?} does; declare it const if it is only read",
                view.shape(),
                view.strides()
            );
        }
        Ok(match (declared, given) {
            (Int32, Argument::Int(value)) => {
                device::Argument::Int32(value.try_into().map_err(|_| {
                    Error::argument(name, format!("is an int32, which cannot hold {value}"))
                })?)
            }
            (Int64, Argument::Int(value)) => device::Argument::Int64(value),
            (Fp32, Argument::Int(value)) => device::Argument::Fp32(value as f32),
            (Fp32, Argument::Float(value)) => device::Argument::Fp32(value as f32),
            (Elements { form: Form::View, element, .. }, Argument::Tensor(view)) => {
                self.admit_elements(template, name, element, view)?;
                view.into()
            }
            (Elements { form: Form::Tensor, element, .. }, Argument::Tensor(view)) => {
                self.admit_elements(template, name, element, view)?;
                self.layouts.push(layout(view));
                device::Argument::Tensor(view.into())
            }
            (Elements { form: Form::Peers, element, .. }, Argument::Peers(group, view)) => {
                self.admit_elements(template, name, element, view)?;
                self.layouts.push(layout(view));
                device::Argument::Peers(peers(name, group, view)?)
            }
            _ => return Err(mismatch(name, declared, given)),
        })
    }

    fn admit_elements(
        &mut self,
        template: &Template,
        name: &str,
        element: &str,
        view: TensorView<'_>,
    ) -> Result<()> {
        let (device, dtype) = (self.device, view.dtype());
        require!(
            view.device == device,
            name,
            "must be on {device}, as the stream is, not on {}",
            view.device
        );
        require!(
            view.is_empty()
                || (view.address != 0 && view.address.is_multiple_of(dtype.size() as u64)),
            name,
            "must have an address that is a multiple of its elements' size, not {:#x}",
            view.address
        );
        let Some(index) = template.header.parameters.get_index_of(element) else {
            let is_right = element == dtype.name() || element.parse::<DType>()? == dtype;
            require!(is_right, name, "must be {element}, not {dtype}");
            return Ok(());
        };
        let set = self.given[index].get_or_insert(dtype.into());
        require!(
            *set == dtype.into() || set.to_string().parse::<DType>().ok() == Some(dtype),
            name,
            "must be {set}, as {element} is in this call, not {dtype}"
        );
        Ok(())
    }
}

fn layout(view: TensorView<'_>) -> Layout {
    let ([batch_step, row_step, step], [.., columns]) = (view.steps(), view.extents());
    let is_whole = |count: usize| (count * view.dtype().size()).is_multiple_of(ROW_ALIGNMENT);
    let is_aligned = view.address.is_multiple_of(ROW_ALIGNMENT as u64)
        && [batch_step, row_step, columns].into_iter().all(is_whole);
    if view.is_empty() || (step == 1 && is_aligned) {
        Layout::Aligned
    } else if step == 1 || columns == 1 {
        Layout::Contiguous
    } else {
        Layout::Strided
    }
}

fn peers(name: &str, group: &Group, view: TensorView<'_>) -> Result<RawPeers> {
    group.check()?;
    let nodes = group.nodes();
    require!(nodes == 1, name, "must be of a group on one node, not on {nodes}");
    let copies = match group.locate(&view) {
        Some(located) => located.raw.copies,
        None if view.is_empty() => Default::default(),
        None => return Err(Error::argument(name, "must lie in a tensor of the group's zeros")),
    };
    Ok(RawPeers { copies, rank: group.rank() as u32, ranks: group.size() as u32, own: view.into() })
}

fn mismatch(name: &str, declared: &ArgumentType, given: Argument<'_>) -> Error {
    let wanted = match declared {
        ArgumentType::Elements { form: Form::Peers, .. } => "a tensor with its group's peers",
        ArgumentType::Elements { .. } => "a tensor",
        ArgumentType::Fp32 => "a number",
        _ => "a whole number",
    };
    let given = match given {
        Argument::Int(value) => value.to_string(),
        Argument::Float(value) => format!("{value:?}"),
        Argument::Tensor(_) => "a plain tensor".into(),
        Argument::Peers(..) => "a tensor with its peers".into(),
    };
    Error::argument(name, format!("must be {wanted}, not {given}"))
}
