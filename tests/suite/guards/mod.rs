//! Ordinary mistakes under default settings, each of which must end in a refusal and not in harm.

mod consent;
mod in_actions;
mod second_copy;
mod secrets;
mod wrong_thing;
