//! A user's epilogue for the built-in GEMM.

use std::{fmt, path::Path, sync::OnceLock};

use super::{Argument, Value, call::Call};
use crate::{
    Error, Result, Target, device,
    error::require,
    jit::Variant,
    ops::recent::Key,
    runtime::Named,
    template::{Template, builtin},
    view::DeviceId,
};

/// A template whose header names an `epilogue`, for [`Gemm::epilogue`](crate::Gemm::epilogue).
///
/// Its kernels stay loaded for as long as the process lives, so make it once and keep it.
pub struct Epilogue {
    template: &'static Template,
    /// Each main loop's template, with this as its part.
    gemms: [OnceLock<&'static Template>; 2],
}

impl Epilogue {
    /// Reads a template. Its includes are looked up beside it.
    pub fn open(path: impl AsRef<Path>) -> Result<Self> {
        Self::of(super::open(path.as_ref())?)
    }

    /// The same from a template's text.
    pub fn from_source(source: &str) -> Result<Self> {
        Self::of(Template::of_text(source)?)
    }

    fn of(template: Template) -> Result<Self> {
        super::require_kind(&template, true)?;
        Ok(Self { template: Box::leak(Box::new(template)), gemms: Default::default() })
    }

    /// The names of its arguments, in order.
    pub fn arguments(&self) -> impl ExactSizeIterator<Item = &str> {
        self.template.header.arguments.keys().map(String::as_str)
    }

    /// `gemm` with this epilogue, if it is a GEMM that takes one.
    pub(crate) fn on(&self, gemm: &'static Template) -> Option<&'static Template> {
        let index = [&*builtin::GEMM, &*builtin::GEMM_WARP]
            .iter()
            .position(|it| std::ptr::eq(*it, gemm))?;
        Some(
            self.gemms[index]
                .get_or_init(|| Box::leak(Box::new(gemm.with_epilogue(self.template)))),
        )
    }
}

impl fmt::Debug for Epilogue {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Epilogue({} of {})", self.template.name(), self.template.path())
    }
}

/// An epilogue, with what one GEMM gives it.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Applied<'a> {
    pub epilogue: &'a Epilogue,
    /// Without them its kernels can only be listed.
    pub arguments: Option<&'a [Argument<'a>]>,
    pub settings: &'a [(&'a str, Value)],
}

/// An [`Applied`] that has been checked.
#[derive(Debug)]
pub(crate) struct Checked<'a> {
    epilogue: &'a Epilogue,
    variant: Variant,
    arguments: Vec<device::Argument>,
}

impl<'a> Applied<'a> {
    /// Whether it takes a tensor that is likely to be as large as the result.
    pub fn has_matrices(&self) -> bool {
        self.epilogue.template.header.arrays().any(|(_, array)| array.extents.len() >= 2)
    }

    pub fn describe(&self, key: &mut Key) {
        key.value((std::ptr::from_ref(self.epilogue.template).addr(), self.settings));
        for argument in self.arguments.unwrap_or_default() {
            key.value(std::mem::discriminant(argument));
            match argument {
                Argument::Int(number) => key.value(number),
                Argument::Float(number) => key.value(number.to_bits()),
                Argument::Tensor(view) | Argument::Peers(_, view) => key.tensor(Some(view)),
                Argument::Stack { first, count, stride } => {
                    key.tensor(Some(first));
                    key.value((count, stride));
                }
                Argument::Absent => {}
            }
        }
    }

    /// `shape` is the GEMM's groups, M and N, which extents of those names must equal.
    pub fn check(
        &self,
        (device, target): (DeviceId, Target),
        shape: [usize; 3],
        has_up: bool,
    ) -> Result<Checked<'a>> {
        let template = self.epilogue.template;
        require!(
            has_up || !template.header.gated,
            "up",
            "is needed by the epilogue {}",
            template.name()
        );
        template.check_target(target)?;
        let (bound, arguments) = match self.arguments {
            Some(arguments) => {
                let known = [("GROUPS", shape[0]), ("M", shape[1]), ("N", shape[2])];
                let call = Call::new(template, (device, target), arguments, self.settings, &known)?;
                (call.bind(template)?, call.arguments)
            }
            None => {
                let unset = vec![device::Argument::Int32(0); template.header.arguments.len()];
                (template.bind(self.settings)?, unset)
            }
        };
        let names = template.header.parameters.keys().map(String::as_str);
        let variant = Variant::new(template, names.zip(bound.values.into_values()).collect());
        Ok(Checked { epilogue: self.epilogue, variant, arguments })
    }
}

impl Checked<'_> {
    pub fn variant(&self, gemm: &Variant) -> Result<Variant> {
        let template = self.epilogue.on(gemm.template);
        let template = template.ok_or_else(|| Error::argument("epilogue", "suits no such GEMM"))?;
        Ok(Variant::of_parts(template, gemm.settings().to_vec(), [&self.variant]))
    }

    /// As the template of `variant` names them, which has them last.
    pub fn arguments(&self, variant: &Variant) -> impl Iterator<Item = Named> + use<> {
        let declared = &variant.template.header.arguments;
        let names = declared.keys().skip(declared.len() - self.arguments.len());
        names.map(String::as_str).zip(self.arguments.clone())
    }
}
