//! Text from users' files and machines, made safe to print. All that tpbench prints goes through [`printable`].

use std::borrow::Cow;

/// Whether a terminal would obey it instead of showing it. The ranges reverse the direction of text.
fn is_command(letter: char) -> bool {
    (letter.is_control() && !matches!(letter, '\n' | '\t'))
        || matches!(letter, '\u{202a}'..='\u{202e}' | '\u{2066}'..='\u{2069}')
}

/// `text` with an escape such as `\u001b` for each control character but newlines and tabs. JSON keeps its meaning.
pub fn printable(text: &str) -> Cow<'_, str> {
    if !text.contains(is_command) {
        return text.into();
    }
    let mut safe = String::with_capacity(text.len());
    for letter in text.chars() {
        if is_command(letter) {
            safe += &format!("\\u{:04x}", u32::from(letter));
        } else {
            safe.push(letter);
        }
    }
    safe.into()
}

/// [`printable`] text that cannot start a line of its own.
pub fn one_line(text: &str) -> String {
    printable(&text.replace(['\n', '\r', '\t'], " ")).into_owned()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn control_characters_are_shown_and_json_keeps_its_meaning() {
        let name = "é\x1b[2J\u{9b}\x7f\u{202e}\r\nx";
        assert_eq!(one_line(name), r"é\u001b[2J\u009b\u007f\u202e  x");
        let json = serde_json::to_string(name).unwrap();
        assert_ne!(printable(&json), json);
        assert_eq!(serde_json::from_str::<String>(&printable(&json)).unwrap(), name);
    }
}
