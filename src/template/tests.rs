use std::fs;

use proptest::prelude::*;

use super::{Home, Template, Value, builtin};
use crate::{Result, Target, testing::assert_refused};

const HEADER: &str = r#"/* warpsmith
format = 1
kernel = "scale"
[parameters]
N = { type = "int", min = 8, max = 64, multiple_of = 8 }
T = { type = "dtype", one_of = ["bf16", "FP32"], default = "bf16" }
MODE = { type = "choice", one_of = ["fast", "exact"], default = "fast" }
ON = { type = "bool", default = false }
[arguments]
x = "View<const T>"
n = "int32"
*/
"#;

fn render(body: &str, settings: &[(&str, &str)]) -> Result<String> {
    let settings: Vec<_> = settings.iter().map(|(name, text)| (name, Value::parse(text))).collect();
    let template = Template::parse("scale.cu", &format!("{HEADER}{body}"), Home::BuiltIn)?;
    Ok(template.bind(&settings)?.render(Target::Sm90a)?.text.trim_start().to_owned())
}

#[test]
fn values_and_defaults_are_filled_in() {
    let text = render(
        "{{N}} {{T}} {{MODE}} {{ON}} {{target}} f({{arguments}})",
        &[("N", "16"), ("T", "Float32")],
    );
    assert_eq!(text.unwrap(), "16 fp32 fast false sm_90a f(const View<const fp32> x, const int n)");
}

#[test]
fn operand_lists_are_written_without_escaping() {
    let text = render(r#"{{operands "+f" "d" (div N 4)}} {{placeholders 1 2}}"#, &[("N", "8")]);
    assert_eq!(text.unwrap(), r#""+f"(d[0]), "+f"(d[1]) %1, %2"#);
}

#[test]
fn a_value_that_breaks_its_rule_is_refused_by_name() {
    for (settings, part) in [
        (&[][..], "parameter N is not set"),
        (&[("N", "12")], "N must be a multiple of 8 from 8 up to 64, not \"12\""),
        (&[("N", "8"), ("N", "8")], "N is set twice"),
        (&[("n", "8")], "no parameter \"n\"; it takes N, T, MODE or ON"),
        (&[("N", "8"), ("T", "fp16")], "T must be bf16 or fp32"),
        (&[("N", "8"), ("ON", "1")], "ON must be true or false"),
        (&[("N", "8"), ("MODE", "fast; evil()")], "MODE must be fast or exact"),
    ] {
        assert_refused(render("", settings), "scale.cu: ", part);
    }
}

#[test]
fn a_faulty_header_is_refused_with_its_cause() {
    for (from, to, part) in [
        ("format = 1", "format = 3", "has format 3"),
        ("format = 1", "", "needs the line `format = 2`"),
        ("min = 8", "minimum = 8", "line 5: unknown field `minimum`"),
        ("\"int32\"", "\"size_t\"", "line 11: an argument is"),
        ("const T", "const U", "argument x: \"U\" is no dtype"),
        ("\"exact\"", "\"a b\"", "parameter MODE: \"a b\" does not fit"),
        ("default = false", "default = 3", "parameter ON: its default must be true or false"),
        ("multiple_of = 8", "multiple_of = 0", "multiple_of must be positive"),
        ("ON =", "target =", "reserved"),
        ("*/", "", "no closing"),
        ("/* warpsmith", "/*", "has no header"),
    ] {
        assert_refused(
            Template::parse("scale.cu", &HEADER.replace(from, to), Home::BuiltIn),
            "scale.cu: ",
            part,
        );
    }
}

#[test]
fn rendering_errors_give_the_line() {
    let deep = "{{#if ON}}".repeat(100);
    for (body, part) in [
        ("\n{{M}}", "line 14: M is not a declared parameter"),
        ("\n\n{{#if ON}}{{/each}}", "line 15"),
        ("{{div N 0}}", "line 13: overflow or division by zero"),
        ("{{#each (range 1000000)}}{{/each}}", "at most 4096"),
        ("{{#each (range 4096)}}{{#each (range 4096)}}{{/each}}{{/each}}", "line 13"),
        ("{{#*inline \"a\"}}{{> a}}{{/inline}}{{> a}}", "partials are not supported"),
        (&deep, "may nest 16"),
    ] {
        assert_refused(render(body, &[("N", "8")]), "scale.cu: ", part);
    }
}

#[test]
fn lines_keep_their_numbers_after_a_block() {
    let text = render("top\n{{#each (range 2)}}\na{{this}}\n{{/each}}\nb", &[("N", "8")]).unwrap();
    let mut number = 13;
    let mut found = Vec::new();
    for line in text.lines() {
        match line.strip_prefix("#line ") {
            Some(next) => number = next.parse().unwrap(),
            None => {
                found.extend((!line.is_empty()).then_some((line, number)));
                number += 1;
            }
        }
    }
    assert_eq!(found, [("top", 13), ("a0", 15), ("a1", 15), ("b", 17)]);
}

#[test]
fn headers_that_include_each_other_are_read_once() {
    let folder = tempfile::tempdir().unwrap();
    fs::write(folder.path().join("a.cuh"), "#include \"b.cuh\"").unwrap();
    fs::write(folder.path().join("b.cuh"), "# include \"a.cuh\"\n#include <include/types.cuh>")
        .unwrap();
    fs::write(folder.path().join("scale.cu"), format!("{HEADER}#include \"a.cuh\"")).unwrap();
    let template = Template::open(&folder.path().join("scale.cu")).unwrap();
    let source = template.bind(&[("N", Value::Int(8))]).unwrap().render(Target::Sm90a).unwrap();
    assert_eq!(
        source.headers.keys().collect::<Vec<_>>(),
        ["a.cuh", "b.cuh", "include/keywords.cuh", "include/types.cuh"]
    );
}

#[test]
fn a_long_template_keeps_its_lines_and_its_headers_have_a_limit_together() {
    let long = format!("{{{{#if N}}}}\n{}{{{{M}}}}{{{{/if}}}}", "{{N}}\n".repeat(10_000));
    assert_refused(render(&long, &[("N", "8")]), "scale.cu: ", "line 10014: M is not");

    let folder = tempfile::tempdir().unwrap();
    let large = format!("{{{{#each (range 4096)}}}}{}{{{{/each}}}}", " ".repeat(1900));
    let include = |name| {
        fs::write(folder.path().join(name), &large).unwrap();
        format!("#include \"{name}\"\n")
    };
    let path = folder.path().join("scale.cu");
    fs::write(&path, format!("{HEADER}{}", ["a.h", "b.h", "c.h"].map(include).concat())).unwrap();
    let template = Template::open(&path).unwrap();
    let rendered = template.bind(&[("N", Value::Int(8))]).unwrap().render(Target::Sm90a);
    assert_refused(rendered, "/", "over 16777216 bytes in all");
}

#[test]
fn every_built_in_parameter_is_described() {
    for template in builtin::all() {
        assert!(template.header.parameters.values().all(|parameter| !parameter.about.is_empty()));
    }
}

proptest! {
    #![proptest_config(crate::testing::seeded())]
    #[test]
    fn any_text_gives_a_result_or_an_error_that_names_the_file(
        pieces in prop::collection::vec(
            prop::sample::select(vec!["{{", "}}", "#if ", "/if", "#each ", "/each", "else", "(", ")", "N", "range ", "\n", "\\", "é", "\"", "!--", "~", "{"]),
            0..14,
        ),
        cut in 0..HEADER.len(),
    ) {
        let damaged = format!("{}{}{}", &HEADER[..cut], pieces.concat(), &HEADER[cut..]);
        let errors = [render(&pieces.concat(), &[("N", "8")]).err(), Template::parse("scale.cu", &damaged, Home::BuiltIn).err()];
        for error in errors.into_iter().flatten() {
            prop_assert!(error.to_string().starts_with("scale.cu: "));
        }
    }
}
