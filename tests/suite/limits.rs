//! Input past the documented limits is refused, and hostile input ends.

use crate::support::{Repo, assert_has};

fn refusal(cluster: &str, derive: &str) -> String {
    let config =
        format!("version: 1\nclusters:\n  path: c/{{name}}/cluster.yaml\n  derive:\n{derive}");
    Repo::of(&[("fleetrun.yaml", &config), ("c/a/cluster.yaml", cluster)])
        .run("render a")
        .exits(2)
        .stderr
}

#[test]
fn yaml_past_a_limit_is_refused() {
    assert_has(
        &refusal(&"# filler\n".repeat(500_000), ""),
        &["c/a/cluster.yaml", "limit of 4 MiB"],
    );
    assert_has(
        &refusal(&format!("a: {}", "[".repeat(200_000)), ""),
        &["limit of 64 levels"],
    );
    let indented: String = (0..100)
        .map(|depth| format!("{}a:\n", " ".repeat(depth)))
        .collect();
    assert_has(&refusal(&indented, ""), &["limit of 64 levels"]);
    let wide = format!(
        "a: &a [{}]\nb: [{}]\n",
        "1,".repeat(10_000),
        "*a,".repeat(10_000)
    );
    assert_has(&refusal(&wide, ""), &["limit of 500000 values"]);
    let nested: String = (1..30)
        .map(|level| {
            format!(
                "a{level}: &a{level} [{}]\n",
                format!("*a{},", level - 1).repeat(9)
            )
        })
        .collect();
    assert_has(
        &refusal(&format!("a0: &a0 x\n{nested}"), ""),
        &["c/a/cluster.yaml", "limit", "fewer aliases"],
    );
}

#[test]
fn templates_past_a_limit_are_refused() {
    let looping = "    a: \"{% for a in range(9999) %}{% for b in range(9999) %}x{% endfor %}{% endfor %}\"\n";
    assert_has(
        &refusal("", looping),
        &["fleetrun.yaml:5", "more work than the limit"],
    );
    assert_has(
        &refusal("", "    a: \"{{ 'x' * 10 ** 11 }}\"\n"),
        &["fleetrun.yaml:5"],
    );
    let doubling: String = (1..60)
        .map(|n| format!("    a{n}: \"{{{{ [a{0}, a{0}] }}}}\"\n", n - 1))
        .collect();
    assert_has(&refusal("a0: text\n", &doubling), &["grows past the limit"]);
    assert_has(
        &refusal(
            "",
            &format!("    a: \"{{{{ {}1 }}}}\"\n", "(".repeat(20_000)),
        ),
        &["fleetrun.yaml:5"],
    );
}

#[test]
fn code_too_intricate_to_follow_depends_on_everything() {
    let doubling: String = (1..60)
        .map(|n| format!("a{n} = [local.a{0}, local.a{0}]\n", n - 1))
        .collect();
    let chain: String = (0..5000)
        .map(|n| format!("b{n} = local.b{}\n", n + 1))
        .collect();
    let backend = "terraform {\n backend \"local\" {}\n}\n";
    let repo = Repo::of(&[
        ("fleetrun.yaml", "version: 1\nstacks: [{path: '*'}]\n"),
        (
            "wide/main.tf",
            &format!(
                "{backend}locals {{\na0 = 1\n{doubling}}}\nresource \"x\" \"y\" {{\n input = local.a59\n}}\n"
            ),
        ),
        ("long/main.tf", &format!("{backend}locals {{\n{chain}}}\n")),
        (
            "deep/main.tf",
            &format!("{backend}locals {{\n a = {}\n}}\n", "[".repeat(100_000)),
        ),
        ("plain/main.tf", backend),
    ]);
    let ran = repo.affected_by(|| repo.write("notes.txt", "x"));
    assert_eq!(ran.selected(), ["deep", "long", "wide"]);
    assert_has(
        &ran.reasons("long")[0],
        &["too intricate to follow, so every file counts"],
    );
    assert_has(&ran.reasons("deep")[0], &["deep/main.tf cannot be parsed"]);
}
