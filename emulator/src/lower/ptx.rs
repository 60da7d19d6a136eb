//! Reads an inline PTX statement. It holds one instruction, perhaps with a predicate `p` that is
//! set from an operand before it or copied to one after it. An `@p` becomes the last operand.

use crate::{
    Result,
    site::{Input, Operand},
};

pub struct Statement {
    pub opcode: String,
    pub operands: Vec<Operand>,
    pub results: Vec<Operand>,
}

/// `inputs` and `outputs` are the places of the call's arguments and results.
pub fn parse(
    text: &str,
    constraints: &str,
    inputs: &[Input],
    outputs: &[usize],
) -> Result<Statement> {
    // Outputs are numbered first. An input whose constraint is a number feeds that output.
    let mut numbered: Vec<Operand> =
        outputs.iter().map(|&word| Operand { input: Input::None, output: Some(word) }).collect();
    let input_constraints =
        constraints.split(',').filter(|constraint| !constraint.starts_with(['=', '~']));
    for (constraint, &input) in input_constraints.zip(inputs) {
        if let Some(tied) = constraint.parse().ok().and_then(|index: usize| numbered.get_mut(index))
        {
            tied.input = input;
        }
        numbered.push(Operand { input, output: None });
    }
    let plain = |token: &str| {
        let immediate = token
            .strip_prefix("0x")
            .map_or(token.parse().ok(), |digits| u64::from_str_radix(digits, 16).ok());
        match token.strip_prefix('$') {
            Some(index) => numbered.get(index.parse::<usize>().ok()?).copied(),
            None if token == "_" => Some(Operand::NONE),
            None => immediate.map(|value| Operand { input: Input::Immediate(value), output: None }),
        }
    };

    let separates = |letter: char| letter.is_whitespace() || "{}[],|".contains(letter);
    let mut predicate = None;
    let mut instructions = Vec::new();
    for statement in text.split(';') {
        let tokens: Vec<&str> =
            statement.split(separates).filter(|token| !token.is_empty()).collect();
        match tokens[..] {
            [] | [".reg", ".pred", "p"] => {}
            ["setp.ne.b32", "p", source, "0"] => predicate = plain(source),
            ["selp.b32", result, "1", "0", "p"] => predicate = plain(result),
            _ => instructions.push(tokens),
        }
    }
    if instructions.is_empty() {
        instructions.push(vec![crate::models::EMPTY]);
    }
    let [tokens] = &instructions[..] else {
        return Err(format!("an asm statement must hold one instruction, unlike `{text}`"));
    };
    let (mut opcode, rest) = match &tokens[..] {
        ["@p", opcode, rest @ ..] => (format!("@p {opcode}"), [rest, &["p"]].concat()),
        all => (all[0].to_owned(), all[1..].to_vec()),
    };
    let mut operands = Vec::new();
    for token in rest {
        if token.starts_with('%') {
            // A special register is part of what the instruction is.
            opcode = format!("{opcode} {token}");
        } else {
            let operand = if token == "p" { predicate } else { plain(token) };
            operands.push(
                operand.ok_or_else(|| format!("the operand `{token}` of {opcode} has no model"))?,
            );
        }
    }
    numbered.truncate(outputs.len());
    Ok(Statement { opcode, operands, results: numbered })
}
