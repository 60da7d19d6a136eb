//! `warpsmith list`.

use serde_json::json;

use super::Report;
use crate::template::builtin;

pub(super) fn run() -> Report {
    let mut lines = Vec::new();
    let mut templates = Vec::new();
    for template in builtin::all() {
        let header = &template.header;
        lines.push(format!("{}: {}", template.name(), header.about));
        for (name, parameter) in &header.parameters {
            let default = parameter
                .default
                .as_ref()
                .map_or("required".into(), |value| format!("default {value}"));
            lines.push(format!(
                "  {name:<13} {} ({}; {default})",
                parameter.about,
                parameter.rule()
            ));
        }
        templates.push(json!({ "name": template.name(), "file": template.path(), "about": header.about, "parameters": header.parameters }));
    }
    Report::new(lines, json!({ "templates": templates }))
}
