//! `warpsmith compile`.

use std::path::PathBuf;

use serde_json::json;

use super::{
    Report, note,
    options::{SettingsOption, platform},
};
use crate::{
    Error, Target,
    check::Outcome,
    compiler::disassemble,
    jit::{Builder, Built, Origin},
    template::{Template, builtin},
};

#[derive(clap::Args)]
pub(super) struct Arguments {
    /// A built-in template's name, or a file.
    #[arg(value_name = "TEMPLATE|FILE")]
    template: PathBuf,
    /// The architecture to compile for.
    #[arg(long, default_value = "sm_90a")]
    target: Target,
    #[command(flatten)]
    settings: SettingsOption,
    /// Print this instead of the summary.
    #[arg(long, value_enum)]
    emit: Option<Emit>,
}

#[derive(Clone, Copy, clap::ValueEnum)]
enum Emit {
    /// The rendered template and its headers. Needs no compiler.
    Source,
    /// The disassembled machine code.
    Asm,
    /// The cubin or code object; in JSON, as hexadecimal.
    Binary,
}

pub(super) fn run(arguments: &Arguments) -> Outcome<Report> {
    let path = &arguments.template;
    let opened;
    let template = match path.to_str().and_then(builtin::named) {
        Some(template) => template,
        None if !path.exists() => {
            let names = builtin::names();
            return Err(Error::file(
                path,
                format!("is not a file, nor one of the templates {names}"),
            )
            .into());
        }
        None => {
            opened = Template::open(path)?;
            &opened
        }
    };
    let bound = template.bind(&arguments.settings.values)?;
    if let Some(Emit::Source) = arguments.emit {
        let listing = bound.render(arguments.target)?.listing();
        return Ok(Report::new([listing.clone()], json!({ "source": listing })));
    }

    let built = Builder::shared().build(&bound, platform(arguments.target))?;
    let binary = &built.entry.binary;
    built.entry.description.warnings.iter().cloned().for_each(note);
    let mut report = summary(&built, &bound.describe());
    match arguments.emit {
        Some(Emit::Asm) => {
            let text = disassemble(binary, arguments.target)?;
            report.json["asm"] = text.as_str().into();
            report.plain = text.into_bytes();
        }
        Some(Emit::Binary) => {
            report.json["binary"] =
                binary.iter().map(|byte| format!("{byte:02x}")).collect::<String>().into();
            report.plain = binary.clone();
        }
        _ => {}
    }
    Ok(report)
}

fn summary(built: &Built, parameters: &str) -> Report {
    let made = &built.entry.description;
    let used = made.resources;
    let cached = built.origin != Origin::Compiler;
    let lines = [
        format!(
            "{} for {}, {} {}",
            made.kernel,
            made.target,
            if cached { "cached from" } else { "compiled by" },
            made.compiler
        ),
        format!("parameters:    {parameters}"),
        format!("id:            {}", made.id),
        format!("registers:     {}", used.registers),
        format!("spills:        {} bytes", used.spill_bytes),
        format!("stack:         {} bytes", used.stack_bytes),
        format!(
            "shared memory: {} bytes static, {} dynamic",
            used.static_shared_bytes, made.dynamic_shared_bytes
        ),
        format!("binary:        {} bytes", built.entry.binary.len()),
    ];
    let mut json = json!(made);
    json["cached"] = cached.into();
    Report::new(lines, json)
}
