//! JSON on its way from one job to the next.
//!
//! The runner masks each line of a secret, so a key file masks `{`, and it drops every job output that holds a mask. So
//! the JSON travels inside a JSON string, with its brackets escaped. A workflow reads it with `fromJSON` twice.

use anyhow::Result;

pub fn write(json: &str) -> String {
    let mut text = String::from('"');
    for character in json.chars() {
        if "{}[]\"\\,".contains(character) || character.is_ascii_control() {
            text += &format!("\\u{:04x}", u32::from(character));
        } else {
            text.push(character);
        }
    }
    text + "\""
}

pub fn read(output: &str) -> Result<String> {
    Ok(serde_json::from_str(output)?)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn no_line_of_a_json_secret_is_in_an_output() {
        let json = serde_json::json!([{"wave": "pr\"öd\n", "runs_on": ["a", "b"]}]).to_string();
        assert!(!write(&json).contains(['{', '}', '[', ']', ',']));
        assert_eq!(read(&write(&json)).unwrap(), json);
    }
}
