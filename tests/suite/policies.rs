//! Policies, and the notes that hooks add to a report.

use crate::support::{Repo, assert_has, assert_lacks};

#[test]
fn a_denial_by_conftest_fails_the_plan_and_blocks_the_apply() {
    let note = "    hooks: {after_plan: 'grep -q resource_changes $FLEETRUN_PLAN_JSON; printf \"**Cost** @all <!--\\n\\`\\`\\`\" >$FLEETRUN_REPORT'}\n";
    let repo = Repo::with_regions(&["e/a", "w/b"], note, "policies: [policy]\n");
    let policy = "package fleet\nimport rego.v1\n\
                  deny contains \"too large\" if {\n  some change in input.resource_changes\n  change.change.after.input.size > 4\n}\n\
                  warn contains \"the west is costly\" if data.fleetrun.doc.cluster.region == \"w\"\n";
    repo.write("policy/size.rego", policy);
    repo.write("c/e/a/cluster.yaml", "size: 5\n");
    let comment = repo.run("plan --format markdown").exits(1).stdout;
    assert_has(
        &comment,
        &[
            "Denied by policy",
            "`too large` — `e/a:s`",
            "`the west is costly` — `w/b:s`",
        ],
    );
    let html = comrak::markdown_to_html(&comment, &comrak::Options::default());
    assert_has(&html, &["<strong>Cost</strong>", "</blockquote>"]);
    assert_lacks(&comment, &["@all", "<!--"]);
    assert_eq!(
        repo.status_line("apply --yes --allow-destroy", 1),
        "held applied"
    );
    assert_eq!(repo.states().len(), 1);

    repo.write("policy/size.rego", "package");
    assert_has(
        &repo.run("apply --yes").exits(1).stdout,
        &["the policies could not be run", "size.rego"],
    );
}
