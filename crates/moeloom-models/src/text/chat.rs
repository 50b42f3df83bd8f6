//! Rendering a chat template, in the dialect of Jinja that transformers sets up.

use std::{collections::BTreeMap, fmt::Write};

use minijinja::{Environment, ErrorKind, Value, context};

use crate::{Error, Result};

pub(super) const FILE: &str = "chat_template.jinja";
const SPECIAL_TOKENS: [&str; 4] = ["bos_token", "eos_token", "pad_token", "unk_token"];

/// A special token's text, which the settings hold either bare or in an object.
pub(super) fn special_token<'a>(settings: &'a serde_json::Value, name: &str) -> Option<&'a str> {
    settings[name].as_str().or(settings[name]["content"].as_str())
}

/// One user's message, followed by the opening of the assistant's turn.
pub(super) fn render(
    template: &str,
    settings: &serde_json::Value,
    message: &str,
) -> Result<String> {
    let refuse = |reason: String| minijinja::Error::new(ErrorKind::InvalidOperation, reason);
    let mut jinja = Environment::new();
    jinja.set_trim_blocks(true);
    jinja.set_lstrip_blocks(true);
    jinja.set_unknown_method_callback(minijinja_contrib::pycompat::unknown_method_callback);
    jinja.add_function("raise_exception", move |reason: String| Err::<Value, _>(refuse(reason)));
    jinja.add_function("strftime_now", move |format: String| {
        let mut date = String::new();
        let written = write!(date, "{}", chrono::Local::now().format(&format));
        written.map(|()| date).map_err(|_| refuse(format!("`{format}` is not a date format")))
    });
    let tokens: BTreeMap<_, _> = SPECIAL_TOKENS
        .iter()
        .filter_map(|&name| Some((name, special_token(settings, name)?)))
        .collect();
    let variables = context! {
        messages => [context! { role => "user", content => message }],
        add_generation_prompt => true,
        tools => (),
        documents => (),
        ..Value::from_serialize(tokens)
    };
    jinja
        .render_str(template, variables)
        .map_err(|error| Error::Text(format!("the chat template failed: {error}")))
}
