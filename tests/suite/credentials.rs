//! OIDC, against an issuer and a token endpoint on loopback, over TLS.

use serde_json::Value as Json;

use crate::support::{
    Pull, Repo, assert_has, assert_lacks,
    github::{GitHub, REQUEST_TOKEN},
    runner,
};

const AZURE: &str = "credentials:\n  azure: {client_id: client, tenant_id: tenant, subscription_id: 'sub-{{ stack.name }}'}\n";
const TOKENS: &str = ", tokens: {token: aks}";
const TAKES_A_TOKEN: &str = "variable \"token\" {\n  sensitive = true\n  ephemeral = true\n}\n\
                             resource \"terraform_data\" \"a\" {\n  provisioner \"local-exec\" { command = \"echo $TF_VAR_token >$HOME/token\" }\n}\n";

/// One root, whose every command leaves its arguments and environment in the home folder.
fn root(config: &str, stack: &str, code: &str) -> Repo {
    let repo = Repo::of(&[
        (
            "fleetrun.yaml",
            &format!(
                "version: 1\nwrapper: [./wrap]\n{config}stacks: [{{path: '{{name}}', backend: {{path: '{{{{ env.FLEET_STATE }}}}/a.tfstate'}}{stack}}}]\n"
            ),
        ),
        (
            "app/main.tf",
            &format!("terraform {{\n  backend \"local\" {{}}\n}}\n{code}"),
        ),
    ]);
    repo.script(
        "wrap",
        "env >\"$HOME/env\"; echo \"$@\" >>\"$HOME/arguments\"; exec \"$@\"",
    );
    repo
}

fn federated(config: &str, stack: &str, code: &str) -> (Repo, GitHub) {
    let mut repo = root(config, stack, code);
    let github = GitHub::start();
    runner::federate(&mut repo, &github);
    (repo, github)
}

#[test]
fn a_token_is_minted_for_the_plan_and_again_for_the_apply_and_shows_nowhere() {
    let (mut repo, github) = federated(AZURE, TOKENS, TAKES_A_TOKEN);
    repo.set("GITHUB_ACTIONS", "true");
    repo.set("TF_LOG", "debug");
    // The first ID token has expired on its way, and each access token is about to.
    github.state().identity.lives = vec![-5, 300];
    github.state().identity.access_life = 0;
    let ran = repo.run("apply --yes").exits(0);
    assert_eq!(
        github.state().identity.granted,
        ["client 6dae42f8-4368-4678-94ff-3960e28e3630/.default"; 2]
    );
    assert_eq!(repo.read("../home/token"), "canary-access-2\n");
    let (masks, log): (Vec<&str>, Vec<&str>) = ran
        .stderr
        .lines()
        .partition(|line| line.starts_with("::add-mask::"));
    assert_eq!(
        masks,
        ["::add-mask::canary-access-1", "::add-mask::canary-access-2"]
    );
    assert_lacks(
        &[
            log.concat(),
            ran.stdout.clone(),
            repo.read("../home/arguments"),
            repo.leftovers(),
        ]
        .concat(),
        &["canary"],
    );
}

#[test]
fn a_token_that_a_provider_quotes_stays_out_of_the_comment_and_the_artifacts() {
    let quoting = "variable \"token\" {}\noutput \"a\" { value = tonumber(var.token) }\n";
    let mut pull = Pull::open(root(AZURE, TOKENS, ""));
    runner::federate(&mut pull.repo, &pull.github);
    pull.repo.append("app/main.tf", quoting);
    pull.push();
    let stdout = pull.run(1).exits(1).stdout;
    assert_has(
        &pull.github.only_comment(),
        &["cannot convert", "(sensitive)"],
    );
    let artifacts: String = pull
        .github
        .state()
        .artifacts
        .iter()
        .map(|artifact| artifact.text())
        .collect();
    assert_lacks(
        &[
            stdout,
            pull.github.only_comment(),
            artifacts,
            pull.repo.read("../summary"),
        ]
        .concat(),
        &["canary"],
    );
}

#[test]
fn a_refusal_names_the_federated_credential_to_create() {
    let (repo, github) = federated(
        &AZURE.replace("client,", "stranger, cloud: china,"),
        TOKENS,
        TAKES_A_TOKEN,
    );
    let credential = r#""subject":"repo:acme/fleet:environment:prod","audiences":["api://AzureADTokenExchangeChina"]"#;
    let advice = [
        "issuer    https://token.actions.githubusercontent.com",
        "give the identity stranger",
        credential,
    ];
    assert_has(
        &repo.run("plan").exits(1).stdout,
        &[&["AADSTS700213"][..], &advice].concat(),
    );
    assert!(github.state().identity.granted.is_empty());

    // The same, when it is a provider that Entra refuses.
    repo.replace("fleetrun.yaml", TOKENS, "");
    repo.write(
        "app/main.tf",
        "terraform {\n  backend \"local\" {}\n}\noutput \"a\" { value = tonumber(\"AADSTS700213\") }\n",
    );
    assert_has(&repo.run("plan").exits(1).stdout, &advice);
    assert_has(&repo.read("../home/env"), &["ARM_ENVIRONMENT=china\n"]);
}

#[test]
fn an_apply_that_outlasts_its_id_token_can_still_sign_in_to_each_cloud() {
    let others = "  aws: {role_arn: 'arn:aws:iam::1:role/{{ phase }}'}\n  gcp: {provider: projects/1/pools/p, service_account: a@b.example}\n";
    let slow = r#"resource "terraform_data" "a" {
  provisioner "local-exec" {
    command = <<-END
      cp $AWS_WEB_IDENTITY_TOKEN_FILE $HOME/first
      cp $GOOGLE_APPLICATION_CREDENTIALS $HOME/gcp
      for try in $(seq 600); do cmp -s $AWS_WEB_IDENTITY_TOKEN_FILE $HOME/first || exit 0; sleep 0.1; done; exit 1
    END
  }
}
"#;
    let (repo, github) = federated(&format!("{AZURE}{others}"), "", slow);
    github.state().identity.lives = vec![2];
    repo.run("apply --yes").exits(0);
    assert!(
        github
            .state()
            .identity
            .issued
            .iter()
            .all(|audience| audience == "sts.amazonaws.com")
    );

    let env = repo.read("../home/env");
    let address = format!("{}/oidc?api-version=2.0&audience=", github.secure_url);
    let request = format!("ARM_OIDC_REQUEST_URL={address}api%3A%2F%2FAzureADTokenExchange\n");
    assert_has(
        &env,
        &[
            "ARM_USE_OIDC=true\n",
            "ARM_CLIENT_ID=client\n",
            "ARM_TENANT_ID=tenant\n",
            "ARM_SUBSCRIPTION_ID=sub-app\n",
            &request,
        ],
    );
    assert_has(
        &env,
        &[
            &format!("ARM_OIDC_REQUEST_TOKEN={REQUEST_TOKEN}\n"),
            "AWS_ROLE_ARN=arn:aws:iam::1:role/apply\n",
        ],
    );
    // Either would be preferred, and would expire.
    assert_lacks(&env, &["ARM_OIDC_TOKEN"]);
    let account: Json = serde_json::from_str(&repo.read("../home/gcp")).unwrap();
    assert_eq!(
        account["audience"],
        "//iam.googleapis.com/projects/1/pools/p"
    );
    assert_eq!(
        account["credential_source"]["url"],
        format!("{address}https%3A%2F%2Fiam.googleapis.com%2Fprojects%2F1%2Fpools%2Fp")
    );
    assert_eq!(
        account["credential_source"]["headers"]["Authorization"],
        format!("Bearer {REQUEST_TOKEN}")
    );
    assert_lacks(&repo.leftovers(), &["canary"]);
}

#[test]
fn on_a_laptop_only_the_subscription_is_set_and_a_token_is_the_users_own() {
    let mut repo = root(
        &AZURE.replace("client,", "'{{ vars.CLIENT }}',"),
        TOKENS,
        TAKES_A_TOKEN,
    );
    assert_has(
        &repo.run("plan").exits(1).stdout,
        &["no token for `token`", "run `az login`"],
    );
    repo.set("TF_VAR_token", "given-by-hand");
    repo.run("plan").exits(0);
    assert_has(
        &repo.read("../home/env"),
        &["ARM_SUBSCRIPTION_ID=sub-app\n"],
    );
    assert_lacks(
        &repo.read("../home/env"),
        &["ARM_USE_OIDC", "ARM_CLIENT_ID"],
    );
}
