//! The comment, through `summarize`.

use comrak::nodes::NodeValue;
use serde_json::{Value as Json, json};

use crate::support::{Ran, Repo, assert_has, assert_lacks};

fn change(address: &str, actions: &[&str], before: Json, after: Json) -> Json {
    let change = json!({"actions": actions, "before": before, "after": after, "after_unknown": {}, "before_sensitive": {}, "after_sensitive": {}});
    json!({"address": address, "mode": "managed", "type": address.rsplit('.').nth(1), "change": change})
}

fn update(address: &str, before: Json, after: Json) -> Json {
    change(address, &["update"], before, after)
}

fn delete(address: &str) -> Json {
    change(address, &["delete"], json!({"name": "x"}), Json::Null)
}

fn with(mut entry: Json, pointer: &str, value: Json) -> Json {
    *pointer
        .split('/')
        .fold(&mut entry, |holder, key| &mut holder[key]) = value;
    entry
}

fn plan(changes: impl IntoIterator<Item = Json>) -> Json {
    json!({"format_version": "1.2", "planned_values": {}, "resource_changes": changes.into_iter().collect::<Json>()})
}

fn summarize(plans: impl IntoIterator<Item = (String, Json)>, flags: &[&str]) -> Ran {
    let repo = Repo::empty();
    repo.remove(".git");
    let mut command = repo.fleetrun(&["summarize"]);
    for (name, plan) in plans {
        repo.write(&format!("{name}.json"), plan.to_string());
        command.arg(format!("{name}.json"));
    }
    command.args(flags).output().unwrap().into()
}

fn comment(plan: Json) -> String {
    summarize([("unit".into(), plan)], &[]).exits(0).stdout
}

fn bump(name: &str, to: &str) -> Json {
    let cluster = |version: &str| json!({"name": name, "kubernetes_version": version, "tags": {"dns": format!("{name}.v{version}.example")}});
    update(
        "azurerm_kubernetes_cluster.this",
        cluster("1.30"),
        cluster(to),
    )
}

fn fleet(size: usize, changes: impl Fn(usize, &str) -> Vec<Json>) -> String {
    let name = |number| format!("{}-aks-{number:03}", ["prod", "dev"][number % 2]);
    summarize(
        (0..size).map(|number| (name(number), plan(changes(number, &name(number))))),
        &[],
    )
    .exits(0)
    .stdout
}

#[test]
fn five_hundred_equal_changes_are_one_and_the_unit_that_also_deletes_comes_first() {
    let text = fleet(500, |number, name| {
        [
            Some(bump(name, "1.31")),
            (number == 333).then(|| delete("azurerm_key_vault.this")),
        ]
        .into_iter()
        .flatten()
        .collect()
    });
    assert!(text.chars().count() < 16_000, "{}", text.len());
    assert_has(
        &text.chars().take(2000).collect::<String>(),
        &[
            "500 units change (500 to update, 1 to delete)",
            "**delete** `azurerm_key_vault.this` in `dev-aks-333`",
            "#### 1 unit differs from the rest",
            "#### 499 units get this change",
            "kubernetes_version: \"1.30\" → \"1.31\"",
            "\"‹name›.v1.31.example\"",
        ],
    );
}

#[test]
fn five_hundred_different_changes_fit_and_keep_the_delete_and_the_totals() {
    let text = fleet(500, |number, name| {
        let updates = (0..20).map(|item| {
            update(
                &format!("aws_instance.n{number}_{item}"),
                json!({"size": 1}),
                json!({"size": number}),
            )
        });
        updates
            .chain([bump(name, &format!("1.{number}"))])
            .chain((number == 499).then(|| delete("azurerm_key_vault.this")))
            .collect()
    });
    assert!(text.len() <= 65_001, "{}", text.len());
    assert_has(
        &text,
        &[
            "(10500 to update, 1 to delete)",
            "`azurerm_key_vault.this` in `dev-aks-499`",
            "Shortened to fit",
            "with changes that are not shown",
        ],
    );
}

#[test]
fn a_different_value_or_action_never_hides_in_a_group() {
    let text = fleet(20, |number, name| match number {
        3 => vec![bump(name, "1.32")],
        4 => vec![
            with(
                bump(name, "1.31"),
                "change/actions",
                json!(["delete", "create"]),
            ),
            update("a.b", json!({"n": 1}), json!({"n": 2})),
        ],
        _ => vec![
            bump(name, "1.31"),
            update("a.b", json!({"n": 1}), json!({"n": 2})),
        ],
    });
    assert_has(
        &text,
        &[
            "2 units differ from the rest",
            "`dev-aks-003`: same as the 18 units below, except:",
            "→ \"1.32\"",
            "# does not update a.b",
            "18 units get this change",
        ],
    );
    assert!(text.find("- replace azurerm_kubernetes_cluster.this") < text.find("1.32"));
}

#[test]
fn units_that_differ_only_in_values_of_their_own_share_one_diff() {
    let text = fleet(3, |number, _| {
        vec![change(
            "a.subnet",
            &["create"],
            Json::Null,
            json!({"cidr": format!("10.{number}.0.0/24"), "tier": "node"}),
        )]
    });
    assert_has(
        &text,
        &[
            "3 units get this change, each with its own values",
            "@@ dev-aks-001 @@\n+     cidr: \"10.1.0.0/24\"",
        ],
    );
    assert_eq!(text.matches("tier").count(), 1);
}

#[test]
fn an_outlier_shows_the_attribute_that_sets_it_apart_even_among_lookalikes() {
    let before = json!({"version": "1.30", "nodes": 3});
    let text = fleet(30, |n, _| {
        vec![update(
            "a.b",
            before.clone(),
            json!({"cidr": format!("10.{n}.0.0"), "version": if n == 27 { "1.19" } else { "1.31" }, "nodes": 3}),
        )]
    });
    assert_has(
        &text,
        &[
            "`dev-aks-027`: same as the 29 units below, except:\n\n```diff\n! update a.b\n      version: \"1.30\" → \"1.19\"\n```",
        ],
    );
    let text = fleet(5, |n, _| {
        vec![update(
            "a.b",
            before.clone(),
            json!({"version": "1.31", "nodes": if n == 0 { 3 } else { 5 }}),
        )]
    });
    assert_has(
        &text,
        &["except:\n\n```diff\n# does not change nodes of a.b\n```"],
    );
    let text = fleet(5, |n, _| {
        vec![with(
            delete("a.db"),
            "change/before/name",
            if n == 2 { "live" } else { "scratch" }.into(),
        )]
    });
    assert_has(&text, &["1 unit differs", "-     name: \"live\""]);
}

#[test]
fn one_state_with_many_clusters_is_grouped_by_cluster() {
    let changes = (0..9).map(|number| {
        let name = format!("c{number}");
        with(
            bump(&name, if number == 7 { "1.29" } else { "1.31" }),
            "address",
            format!("module.cluster[\"{name}\"].x.this").into(),
        )
    });
    assert_has(
        &comment(plan(changes)),
        &[
            "1 cluster differs",
            "`unit[\"c7\"]`",
            "8 clusters get this change",
            "module.cluster[\"‹cluster›\"].x.this",
        ],
    );
}

#[test]
fn one_small_change_stays_a_few_lines() {
    assert_eq!(
        comment(plan([update(
            "a.b",
            json!({"n": 1, "same": true}),
            json!({"n": 2, "same": true})
        )])),
        "### ✅ fleetrun: 1 unit changes (1 to update)\n\n#### `unit`\n\n```diff\n! update a.b\n      n: 1 → 2\n```\n"
    );
}

#[test]
fn a_plan_that_does_anything_at_all_is_never_called_unchanged() {
    let idle = || change("a.b", &["no-op"], json!({}), json!({}));
    let cases = [
        (
            plan([with(idle(), "change/importing", json!({"id": "x"}))]),
            "! import a.b",
        ),
        (
            plan([with(idle(), "previous_address", json!("a.old"))]),
            "! move a.b  (moved from a.old)",
        ),
        (
            plan([change("a.b", &["forget"], json!({}), Json::Null)]),
            "no longer managed",
        ),
        (
            plan([with(delete("a.b"), "deposed", json!("00ab"))]),
            "**delete** `a.b` (deposed)",
        ),
        (
            plan([change("a.b", &["transmute"], json!({}), json!({}))]),
            "⚠️ fleetrun: 1 unit changes (1 unknown action)",
        ),
        (
            with(
                plan([]),
                "output_changes/ip",
                json!({"actions": ["update"], "before": "a", "after": "b"}),
            ),
            "value: \"a\" → \"b\"",
        ),
    ];
    for (plan, expected) in cases {
        assert_has(&comment(plan), &["1 unit changes", expected]);
    }
    assert_has(
        &comment(plan([
            idle(),
            change("data.a.b", &["read"], Json::Null, json!({})),
        ])),
        &["no changes"],
    );
}

#[test]
fn replacements_drift_checks_and_errors_are_explained() {
    let replace = with(
        change(
            "a.b",
            &["create", "delete"],
            json!({"net": [{"cni": "a"}]}),
            json!({"net": [{"cni": "b"}]}),
        ),
        "change/replace_paths",
        json!([["net", 0, "cni"]]),
    );
    let check = json!([{"address": {"to_display": "check.up"}, "status": "fail", "instances": [{"address": {"to_display": "check.up"}, "status": "fail", "problems": [{"message": "it is down"}]}]}]);
    let drifted = with(
        with(plan([replace]), "checks", check),
        "resource_drift",
        json!([update("a.c", json!({"n": 1}), json!({"n": 5}))]),
    );
    let drifted = with(
        drifted,
        "relevant_attributes",
        json!([{"resource": "a.c", "attribute": ["n"]}]),
    );
    assert_has(
        &comment(drifted.clone()),
        &[
            "forced by `net[0].cni`",
            "(new one first)",
            "\"a\" → \"b\"  # forces replacement",
            "check.up: it is down",
            "Changed outside Terraform",
            "n: 1 → 5",
        ],
    );
    assert_has(
        &summarize(
            [("unit".into(), with(drifted, "errored", true.into()))],
            &[],
        )
        .exits(1)
        .stdout,
        &["1 unit failed", "planning failed"],
    );
}

#[test]
fn json_long_lists_and_multi_line_text_get_an_inner_diff() {
    let value = |effect: &str, replicas: u8, skipped: u8| {
        let ports: Json = (1..20).filter(|port| *port != skipped).collect();
        json!({"policy": json!({"Statement": [{"Effect": effect, "Same": 1}]}).to_string(), "values": format!("a: 1\nserver:\n  b: 1\n  replicas: {replicas}\n"), "ports": ports})
    };
    let text = comment(plan([update(
        "a.b",
        value("Allow", 2, 0),
        value("Deny", 3, 5),
    )]));
    assert_has(
        &text,
        &[
            "policy(json).Statement[0].Effect: \"Allow\" → \"Deny\"",
            "-     ports[4]: 5\n      values:\n        server:\n-         replicas: 2\n+         replicas: 3\n```",
        ],
    );
    assert_lacks(&text, &["Same", "b: 1"]);
}

#[test]
fn secrets_are_hidden_where_they_are_marked_and_wherever_else_they_turn_up() {
    let marked = with(
        update(
            "a.b",
            json!({"deep": [{"key": "canary-old"}]}),
            json!({"deep": [{"key": "canary-new"}]}),
        ),
        "change/after_sensitive",
        json!({"deep": [{"key": true}]}),
    );
    let marked = with(marked, "change/before_sensitive", json!({"deep": true}));
    let copy = update(
        "a.copy[\"canary-old\"]",
        json!({"url": "x"}),
        json!({"url": "db://u:canary-new@host", "canary-variable": 1}),
    );
    let variable = with(
        with(
            plan([marked]),
            "variables/v/value",
            "canary-variable".into(),
        ),
        "configuration/root_module/variables/v/sensitive",
        true.into(),
    );
    let text = summarize(
        [("one".into(), variable), ("two".into(), plan([copy]))],
        &[],
    )
    .exits(0)
    .stdout;
    assert_has(
        &text,
        &["deep: (sensitive) → (sensitive)", "db://u:(sensitive)@host"],
    );
    assert_lacks(&text, &["canary"]);
}

#[test]
fn settings_hide_chosen_attributes_or_all_values() {
    let plans = || {
        [(
            "unit".into(),
            plan([update(
                "helm.b",
                json!({"auth": {"pass": "canary-1"}, "n": 71}),
                json!({"auth": {"pass": "canary-2"}, "n": 72}),
            )]),
        )]
    };
    for pattern in ["pass", "auth", "helm.auth.p*"] {
        let text = summarize(plans(), &["--hide", pattern]).exits(0).stdout;
        assert_has(&text, &["(hidden) → (hidden)", "71 → 72"]);
        assert_lacks(&text, &["canary"]);
    }
    let text = summarize(plans(), &["--hide-values"]).exits(0).stdout;
    assert_has(&text, &["auth.pass: (hidden) → (hidden)"]);
    assert_lacks(&text, &["canary", "71"]);
}

#[test]
fn a_file_that_is_no_plan_is_refused_by_name() {
    for content in [
        json!({"version": 4, "lineage": "x"}),
        json!([1]),
        json!({"format_version": "2.0", "resource_changes": []}),
    ] {
        assert_has(
            &summarize([("odd".into(), content)], &[]).exits(2).stderr,
            &["cannot read odd.json", "show -json"],
        );
    }
}

#[test]
fn a_huge_plan_in_multibyte_text_fits_with_its_deletes_first() {
    let text = "界".repeat(900);
    let changes = (0..300).map(|n| {
        if n % 10 == 9 {
            delete(&format!("a.gone{n}"))
        } else {
            update(
                &format!("a.名{n}"),
                json!({"a": text, "b": 1}),
                json!({"a": n.to_string() + &text, "b": text}),
            )
        }
    });
    let text = comment(plan(changes));
    assert!(text.len() <= 65_001, "{}", text.len());
    assert_has(&text, &["270 to update, 30 to delete", "Shortened to fit"]);
    assert!(text.find("a.gone299") < text.find("名"));
    assert_sound(&text);
}

/// Parses as GitHub does, and checks that nothing outside code is other than our own plain words.
#[track_caller]
fn assert_sound(markdown: &str) -> Vec<String> {
    let mut options = comrak::Options::default();
    options.extension.table = true;
    options.extension.autolink = true;
    options.extension.strikethrough = true;
    let allowed_html =
        regex::Regex::new(r"^(<details><summary>[\w ,:]+</summary>|</details>)\n?$").unwrap();
    let arena = comrak::Arena::new();
    let mut headings = Vec::new();
    let mut open = 0;
    for node in comrak::parse_document(&arena, markdown, &options).descendants() {
        match &node.data.borrow().value {
            NodeValue::Text(text) => assert!(
                !text.contains(['@', '#', '`', '<', '|', '*']) && !text.contains("EVIL"),
                "{text:?} in:\n{markdown}"
            ),
            NodeValue::HtmlBlock(html) => {
                assert!(
                    allowed_html.is_match(&html.literal),
                    "{:?} in:\n{markdown}",
                    html.literal
                );
                open += if html.literal.starts_with("<details>") {
                    1
                } else {
                    -1
                };
            }
            NodeValue::CodeBlock(code) => {
                assert!(code.fenced && code.closed, "an open fence in:\n{markdown}")
            }
            NodeValue::Heading(_) => headings.push(
                node.descendants()
                    .filter_map(|inner| {
                        inner
                            .data
                            .borrow()
                            .value
                            .text()
                            .map(|text| text.to_string())
                    })
                    .collect(),
            ),
            NodeValue::Document
            | NodeValue::Paragraph
            | NodeValue::List(_)
            | NodeValue::Item(_)
            | NodeValue::Strong(_)
            | NodeValue::Code(_) => {}
            other => panic!("{other:?} in:\n{markdown}"),
        }
    }
    assert_eq!(open, 0, "{markdown}");
    headings
}

#[test]
fn whatever_the_values_hold_the_structure_stands_and_nobody_is_pinged() {
    let long = "`".repeat(300);
    let pieces = [
        "EVIL",
        "`",
        "``",
        "```",
        &long,
        "\n",
        "\r",
        "\n\n",
        "\n```\n",
        "~~~",
        "</details>",
        "<!--",
        "@octocat",
        "#1",
        "|",
        "\\",
        " ",
        "**",
        "[a](http://b)",
        "\u{2028}",
        "\"]",
        "# ",
        "界",
        "\0",
    ];
    let mut rng = fastrand::Rng::with_seed(7);
    for round in 0..120 {
        let secret = format!("canary-{round}\n{{\n\"canary-line\" <{round}>");
        let mut evil = || {
            (0..rng.usize(..7))
                .map(|_| *rng.choice(&pieces).unwrap())
                .collect::<String>()
        };
        let shared = update(
            &format!("a.b[\"{}\"]", evil()),
            json!({evil(): evil(), "x": [evil()]}),
            json!({evil(): evil(), "x": [evil(), evil()], "y": evil() + "=" + &secret + &evil()}),
        );
        let units = (0..[1, 2, 6][round % 3]).map(|number| {
            let replaced = with(change(&format!("a.c[\"{}\"]", evil()), &["delete", "create"], json!({}), json!({"s": secret})), "change/after_sensitive/s", true.into());
            let unshared = [with(replaced, "change/replace_paths", json!([[evil()]])), with(change("a.d", &[&evil()], json!({}), json!({})), "previous_address", evil().into())];
            let plan = plan(unshared.into_iter().filter(|_| number == 0).chain([shared.clone()]));
            let check = json!([{"address": {"to_display": evil()}, "status": "fail", "problems": [{"message": evil() + &secret}]}]);
            let name: String = evil().replace(['/', '\0'], "").chars().take(30).collect();
            let plan = with(plan, "relevant_attributes", json!([{"resource": shared["address"], "attribute": []}]));
            (format!("u{number}{name}"), with(with(plan, "checks", check), "resource_drift", json!([shared])))
        });
        let text = summarize(units.collect::<Vec<_>>(), &[]).exits(0).stdout;
        let headings = assert_sound(&text);
        assert_eq!(
            headings[1..3],
            ["Deletes and replacements", "Failed checks"],
            "{text}"
        );
        assert_has(&text, &["<details><summary>Changed outside Terraform"]);
        assert_lacks(&text, &["canary"]);
    }
}
