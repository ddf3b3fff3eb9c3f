//! Fuzzes the reader that FUZZ_READER names. The library keeps its modules private, so they are compiled in here.
#![no_main]
#![allow(dead_code, unused_imports)]

#[path = "../src"]
mod library {
    pub mod formats;
    pub mod model;
    pub mod plan;
    #[path = "testing/readers.rs"]
    pub mod readers;
    pub mod repo;
    pub mod report;
    pub mod rollout;
    #[path = "testing/tree.rs"]
    mod tree_in_memory;
}

use std::sync::LazyLock;

use library::*;
use rayon::{ThreadPool, ThreadPoolBuilder};

static READER: LazyLock<String> =
    LazyLock::new(|| std::env::var("FUZZ_READER").expect("FUZZ_READER"));
/// With the stack that fleetrun gives itself.
static POOL: LazyLock<ThreadPool> = LazyLock::new(|| {
    ThreadPoolBuilder::new()
        .num_threads(1)
        .stack_size(128 << 20)
        .build()
        .expect("a thread")
});

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| POOL.install(|| readers::read(&READER, bytes)));
