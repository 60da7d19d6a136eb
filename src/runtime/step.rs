//! What an op puts on a stream.

use std::{borrow::Cow, sync::Arc};

use crate::{
    device::{
        Argument, Grid, Rows,
        nccl::{AllToAll, Communicator},
    },
    jit::Variant,
    template::{ArgumentType, Form},
};

/// An argument, and what its template calls it.
pub(crate) type Named = (&'static str, Argument);

/// An array of [`Named`], written like the fields of a struct.
macro_rules! arguments {
    (@value $name:ident) => { $name };
    (@value $name:ident $value:expr) => { $value };
    ($($name:ident $(: $value:expr)?),* $(,)?) => {
        [$((
            stringify!($name),
            $crate::device::Argument::from($crate::runtime::arguments!(@value $name $($value)?)),
        )),*]
    };
}
pub(crate) use arguments;

/// One kernel to run.
#[derive(Clone, Debug)]
pub(crate) struct Launch {
    pub variant: Cow<'static, Variant>,
    pub grid: Grid,
    /// In the order of the declaration.
    pub arguments: Vec<Argument>,
}

impl Launch {
    /// `named` has each declared argument once, in any order. Anything else is a fault of the op.
    pub fn new(
        variant: Cow<'static, Variant>,
        grid: Grid,
        named: impl IntoIterator<Item = Named>,
    ) -> Self {
        let (template, mut given) = (variant.template, 0u128);
        let declared = &template.header.arguments;
        let arguments = vec![Argument::Int32(0); declared.len()];
        let (mut launch, mut next) = (Self { variant, grid, arguments }, 0);
        for (name, argument) in named {
            // Ops mostly follow the declaration's order, which spares a look-up.
            let follows = declared.get_index(next).is_some_and(|(own, _)| own == name);
            let index = if follows { next } else { launch.index_of(name) };
            assert!(given >> index & 1 == 0, "{} is given {name} twice", template.name());
            (launch.arguments[index], given, next) = (argument, given | 1 << index, index + 1);
        }
        if let Some((name, _)) = declared.get_index(given.trailing_ones() as usize) {
            panic!("{} is not given {name}", template.name());
        }
        launch
    }

    fn index_of(&self, name: &str) -> usize {
        let template = self.variant.template;
        let index = template.header.arguments.get_index_of(name);
        index.unwrap_or_else(|| panic!("{} has no argument {name}", template.name()))
    }

    pub fn set(&mut self, name: &str, argument: Argument) {
        let index = self.index_of(name);
        self.arguments[index] = argument;
    }

    #[cfg(test)]
    pub fn get(&self, name: &str) -> Argument {
        self.arguments[self.index_of(name)]
    }

    /// The driver reads each argument at the size of the kernel's parameter.
    pub(super) fn matches_declaration(&self) -> bool {
        let declared = self.variant.template.header.arguments.values();
        declared.len() == self.arguments.len()
            && declared.zip(&self.arguments).all(|pair| {
                matches!(
                    pair,
                    (ArgumentType::Int32 | ArgumentType::Bool, Argument::Int32(_))
                        | (ArgumentType::Int64, Argument::Int64(_))
                        | (ArgumentType::Array(_), Argument::Array(_))
                        | (ArgumentType::Fp32, Argument::Fp32(_))
                        | (ArgumentType::Elements { form: Form::View, .. }, Argument::View(_))
                        | (ArgumentType::Symmetric, Argument::Symmetric(_))
                        | (ArgumentType::TensorMap, Argument::TensorMap(_))
                )
            })
    }
}

#[derive(Debug)]
pub(crate) enum Step {
    Launch(Launch),
    Zero(Rows),
    Copy { from: u64, to: u64, bytes: usize },
    AllToAll(Arc<Communicator>, AllToAll),
}

impl Step {
    pub fn variant(&self) -> Option<&Variant> {
        match self {
            Self::Launch(launch) => Some(&launch.variant),
            _ => None,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::template::builtin;

    fn launch(named: &[Named]) -> Launch {
        let variant = Variant::new(&builtin::NODES_SUM, Vec::new());
        Launch::new(Cow::Owned(variant), Grid::new(1, 32), named.to_vec())
    }

    #[test]
    fn arguments_go_by_name_and_each_is_needed_once() {
        let all = arguments![bytes: 7, out: None, inbox: None, nodes: 2];
        assert_eq!(launch(&all).arguments, [None.into(), 2.into(), None.into(), 7.into()]);
        let [twice, unknown] =
            [arguments![nodes: 2], arguments![ranks: 2]].map(|more| [&all[..], &more].concat());
        for wrong in [&all[1..], &twice, &unknown] {
            assert!(std::panic::catch_unwind(|| launch(wrong).arguments).is_err());
        }
    }
}
