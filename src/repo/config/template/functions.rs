//! The Jinja environment: strict about undefined values, limited in work, and with fleetrun's own functions.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

use base64::{Engine, engine::general_purpose::STANDARD};
use ipnet::IpNet;
use minijinja::{
    Environment, Error, ErrorKind, UndefinedBehavior,
    value::{Rest, Value, ValueKind},
};

use super::{
    TemplateError,
    scope::{Omit, to_jinja},
};
use crate::model::{key::KeyPath, memo::Memo};

/// minijinja charges fuel for memory too, so this bounds both work and memory.
const FUEL: u64 = 1_000_000;

pub fn environment() -> Environment<'static> {
    let mut jinja = Environment::new();
    jinja.set_undefined_behavior(UndefinedBehavior::SemiStrict);
    jinja.set_fuel(Some(FUEL));
    jinja.set_formatter(|out, state, value| match value.kind() {
        ValueKind::None | ValueKind::Plain => {
            Err(invalid("null and `omit` cannot be part of a text".into()))
        }
        ValueKind::Bool => Ok(write!(out, "{}", value.is_true())?),
        _ => minijinja::escape_formatter(out, state, value),
    });
    jinja.add_global("omit", Value::from_object(Omit));
    jinja.add_function("refuse", refuse);
    jinja.add_function("cidrsubnet", cidrsubnet);
    jinja.add_function("cidrhost", cidrhost);
    jinja.add_filter("dig", dig);
    jinja.add_filter("fromjson", fromjson);
    jinja.add_filter("b64encode", |text: &str| STANDARD.encode(text));
    jinja.add_test("cidr", |value: &Value| {
        value
            .as_str()
            .and_then(|text| network(text).ok())
            .is_some_and(|net| net == net.trunc())
    });
    let patterns = Memo::default();
    jinja.add_test("matching", move |text: &str, pattern: &str| {
        let compiled = patterns.get(pattern.to_owned(), || {
            regex::Regex::new(pattern).map(std::sync::Arc::new)
        });
        compiled.map(|regex| regex.is_match(text)).map_err(|error| {
            // The lines before the last quote the pattern.
            invalid(format!(
                "not a regular expression: {}",
                error.to_string().lines().last().unwrap_or_default()
            ))
        })
    });
    jinja
}

fn invalid(message: String) -> Error {
    Error::new(ErrorKind::InvalidOperation, message)
}

fn refuse(key: &str, message: String, fix: Option<String>) -> Result<Value, Error> {
    let error = TemplateError {
        key: Some(KeyPath::dotted(key)),
        message,
        fix: fix.unwrap_or_else(|| "change that value".into()),
    };
    Err(Error::from(ErrorKind::InvalidOperation).with_source(error))
}

/// The value below the given keys, or none where any of them is absent.
fn dig(value: &Value, keys: Rest<Value>) -> Value {
    let found = keys
        .iter()
        .try_fold(value.clone(), |value, key| value.get_item(key).ok());
    found
        .filter(|value| !value.is_undefined())
        .unwrap_or_else(|| ().into())
}

fn fromjson(text: &str) -> Result<Value, Error> {
    // The text may be a secret, so the error gives only the place.
    let json: serde_json::Value = serde_json::from_str(text).map_err(|error| {
        invalid(format!(
            "not JSON, at line {}, column {}",
            error.line(),
            error.column()
        ))
    })?;
    Ok(to_jinja(&(&json).into()))
}

fn network(text: &str) -> Result<IpNet, Error> {
    // Text that is not a network may be a secret, so the error does not quote it.
    text.parse()
        .map_err(|_| invalid("the prefix is not in CIDR notation, such as 10.0.0.0/16".into()))
}

fn address_in(network: IpNet, offset: u128) -> IpAddr {
    match network.network() {
        IpAddr::V4(first) => Ipv4Addr::from(u32::from(first) | offset as u32).into(),
        IpAddr::V6(first) => Ipv6Addr::from(u128::from(first) | offset).into(),
    }
}

/// The largest number of `bits` bits.
fn largest(bits: u8) -> u128 {
    u128::MAX.checked_shr(128 - u32::from(bits)).unwrap_or(0)
}

fn cidrsubnet(prefix: &str, new_bits: u8, number: u128) -> Result<String, Error> {
    let outer = network(prefix)?;
    let length = outer.prefix_len().saturating_add(new_bits);
    if length > outer.max_prefix_len() || number > largest(new_bits) {
        return Err(invalid(format!(
            "{prefix} has no /{length} subnet number {number}"
        )));
    }
    let offset = number
        .checked_shl((outer.max_prefix_len() - length).into())
        .unwrap_or(0);
    Ok(format!("{}/{length}", address_in(outer, offset)))
}

/// A negative number counts from the end.
fn cidrhost(prefix: &str, number: i128) -> Result<String, Error> {
    let outer = network(prefix)?;
    let last = largest(outer.max_prefix_len() - outer.prefix_len());
    let offset = if number < 0 {
        last.checked_sub(number.unsigned_abs() - 1)
    } else {
        Some(number.unsigned_abs())
    };
    let offset = offset
        .filter(|offset| *offset <= last)
        .ok_or_else(|| invalid(format!("{prefix} has no host number {number}")))?;
    Ok(address_in(outer, offset).to_string())
}
