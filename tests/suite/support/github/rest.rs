//! The REST API.

use axum::response::{IntoResponse, Response};
use jsonwebtoken::{Algorithm, DecodingKey, Validation};
use serde_json::{Value as Json, json};

use super::{Request, Service, TOKEN, contract, keys, refuse, reply};

pub const APP: u64 = 4711;
const APP_TOKEN: &str = "ghs_canaryinstallation";

#[derive(Clone, Default)]
pub struct PullRequest {
    pub head: String,
    pub is_fork: bool,
    pub labels: Vec<&'static str>,
    pub merged_at: Option<String>,
    /// The commits that its merge put on main.
    pub commits: Vec<String>,
}

#[derive(Clone, Copy, Default)]
pub struct Environment {
    pub has_reviewers: bool,
    pub is_approved: bool,
}

#[derive(Clone)]
pub struct Job {
    pub name: String,
    pub attempt: u64,
    pub status: &'static str,
    pub conclusion: Option<&'static str>,
    pub has_started: bool,
}

/// A status, a body, and a header.
type Answer = (u16, Json, Option<(&'static str, String)>);

impl Service {
    /// Every exchange that succeeds is held to GitHub's description.
    pub(super) fn checked(&mut self, parts: &[&str], request: &Request) -> Response {
        let (status, body, header) = match self.rest(parts, request) {
            Ok(answer) => answer,
            Err((status, message)) => return refuse(status, message),
        };
        self.breaches
            .extend(contract::breaches(parts, request, status, &body));
        let response = if body.is_null() {
            axum::http::StatusCode::from_u16(status)
                .unwrap()
                .into_response()
        } else {
            reply(status, body)
        };
        (header.map(|header| [header]), response).into_response()
    }

    fn rest(&mut self, parts: &[&str], request: &Request) -> Result<Answer, (u16, &'static str)> {
        let is_app = || {
            let mut validation = Validation::new(Algorithm::RS256);
            validation.set_issuer(&[APP]);
            let key =
                DecodingKey::from_rsa_pem(&std::fs::read(keys().join("app.pub")).unwrap()).unwrap();
            let token = jsonwebtoken::decode::<Json>(&request.bearer, &key, &validation);
            token.is_ok_and(|token| {
                token.claims["exp"].as_u64().unwrap() <= jsonwebtoken::get_current_timestamp() + 600
            })
        };
        let body = match (request.method.as_str(), parts) {
            ("GET", ["repos", "acme", "fleet", "installation"]) if is_app() => {
                json!({"id": 31, "app_id": APP})
            }
            ("POST", ["app", "installations", "31", "access_tokens"])
                if is_app() && request.json["repositories"] == json!(["fleet"]) =>
            {
                return Ok((
                    201,
                    json!({"token": APP_TOKEN, "expires_at": self.now()}),
                    None,
                ));
            }
            (_, ["repos", "acme", "fleet", rest @ ..]) if rest.contains(&"variables") => {
                return self.variable(rest, request);
            }
            _ if request.bearer != TOKEN => return Err((401, "Bad credentials")),
            ("GET", ["user"]) if self.login.ends_with("[bot]") => {
                return Err((403, "Resource not accessible by integration"));
            }
            ("GET", ["user"]) => json!({"login": self.login, "id": 9}),
            (
                "GET",
                [
                    "repos",
                    "acme",
                    "fleetrun",
                    "contents",
                    "host",
                    "release.json",
                ],
            ) if self.settings.contains_key("release.json") => {
                self.settings["release.json"].clone()
            }
            (method, ["repos", "acme", "fleet", first, ..])
                if !self.is_granted(first, method != "GET") =>
            {
                return Err((403, "Resource not accessible by integration"));
            }
            ("GET", ["repos", "acme", "fleet", "commits", _, "pulls"]) if self.lag > 0 => {
                self.lag -= 1;
                json!([])
            }
            ("GET", ["repos", "acme", "fleet", rest @ ..]) => return self.read(rest, request),
            (_, ["repos", "acme", "fleet", rest @ ..]) => return self.write(rest, request),
            _ => return Err((404, "Not Found")),
        };
        Ok((200, body, None))
    }

    fn is_granted(&self, resource: &str, writes: bool) -> bool {
        let scopes: &[&str] = match resource {
            "actions" | "environments" => &["actions"],
            "issues" => &["issues", "pull-requests"],
            "commits" | "pulls" => &["pull-requests"],
            _ => return true,
        };
        let suffices = |level: &Json| level == "write" || level == "read" && !writes;
        self.granted
            .as_ref()
            .is_none_or(|granted| scopes.iter().any(|scope| suffices(&granted[scope])))
    }

    fn read(
        &self,
        parts: &[&str],
        Request { path, query, .. }: &Request,
    ) -> Result<Answer, (u16, &'static str)> {
        let missing = (404, "Not Found");
        let given = |name: &str, default: usize| {
            query
                .get(name)
                .map_or(default, |text| text.parse().unwrap())
        };
        let page = given("page", 1);
        let size = given("per_page", 30).min(100);
        let next = |total: usize| {
            let link = format!(
                "<{}{path}?per_page={size}&page={}>; rel=\"next\"",
                self.url,
                page + 1
            );
            (page * size < total).then_some(("link", link))
        };
        let body = match parts {
            _ if self.settings.contains_key(&parts.join("/")) => {
                self.settings[&parts.join("/")].clone()
            }
            ["pulls"] if query["state"] == "closed" => {
                let merged = self
                    .pulls
                    .iter()
                    .rev()
                    .filter(|(_, pull)| pull.merged_at.is_some());
                merged
                    .take(size)
                    .map(|(number, _)| self.pull(*number))
                    .collect()
            }
            ["pulls"] if query["state"] == "open" => {
                let open = self
                    .pulls
                    .iter()
                    .rev()
                    .filter(|(_, pull)| pull.merged_at.is_none());
                open.take(size)
                    .map(|(number, _)| self.pull(*number))
                    .collect()
            }
            ["actions", "runs"] => {
                let run = |title| json!({"id": 9000, "status": "queued", "path": ".github/workflows/fleetrun-apply.yml", "event": "workflow_dispatch", "display_title": title});
                json!({"total_count": self.queued.len(), "workflow_runs": self.queued.iter().map(run).collect::<Json>()})
            }
            ["actions", "runs", run, rest @ .., "jobs"] => {
                let all = self.jobs.get(&run.parse().unwrap()).ok_or(missing)?;
                let attempt = rest
                    .last()
                    .map(|number| number.parse().unwrap())
                    .or(all.iter().map(|job| job.attempt).max());
                let in_attempt: Vec<_> = all
                    .iter()
                    .filter(|job| Some(job.attempt) == attempt)
                    .collect();
                let jobs = in_attempt.iter().skip((page - 1) * size).take(size).map(|job| {
                    let runner = job.has_started.then_some("runner");
                    json!({"name": job.name, "status": job.status, "conclusion": job.conclusion, "runner_name": runner})
                });
                return Ok((
                    200,
                    json!({"total_count": in_attempt.len(), "jobs": jobs.collect::<Json>()}),
                    next(in_attempt.len()),
                ));
            }
            ["issues", number, "comments"] => {
                let ids: Vec<usize> = (1..=self.comments.len())
                    .filter(|id| self.comments[id - 1].2.to_string() == *number)
                    .collect();
                let items = ids
                    .iter()
                    .skip((page - 1) * size)
                    .take(size)
                    .map(|id| self.comment(*id));
                return Ok((200, items.collect(), next(ids.len())));
            }
            ["issues"] => (1..=self.issues.len())
                .filter(|number| self.issues[number - 1].0 == query["state"])
                .map(|number| self.issue(number))
                .collect(),
            ["commits", commit, "pulls"] => self
                .pulls
                .iter()
                .filter(|(_, pull)| pull.commits.iter().any(|pull_commit| pull_commit == commit))
                .map(|(number, _)| self.pull(*number))
                .collect(),
            ["pulls", number] => {
                let number = number.parse().unwrap();
                let mut pull = self.pull(number);
                pull["merged_by"] = json!(
                    self.pulls[&number]
                        .merged_at
                        .as_ref()
                        .map(|_| json!({"login": "author"}))
                );
                pull
            }
            ["actions", "artifacts"] => {
                let named = self.artifacts.iter().enumerate().filter(|(_, artifact)| {
                    artifact.name == query["name"] && artifact.created_at.is_some()
                });
                let artifacts: Vec<Json> = named
                    .map(|(position, artifact)| {
                        let mut run = json!({"id": artifact.run, "head_sha": self.runs[&artifact.run]});
                        if let Some(branch) = self.branches_of_runs.get(&artifact.run) {
                            run["head_branch"] = json!(branch);
                        }
                        json!({"id": position, "expired": artifact.is_expired, "created_at": artifact.created_at, "digest": artifact.digest, "workflow_run": run})
                    })
                    .collect();
                json!({"total_count": artifacts.len(), "artifacts": artifacts})
            }
            ["actions", "artifacts", _, "zip"] if self.has_expired_downloads => {
                return Err((410, "Artifact has expired"));
            }
            ["actions", "artifacts", id, "zip"] => {
                return Ok((
                    302,
                    Json::Null,
                    Some(("location", self.signed(id.parse().unwrap()))),
                ));
            }
            ["environments", name] => {
                let rule = json!({"type": "required_reviewers", "prevent_self_review": self.prevents_self_review, "reviewers": [{"type": "User", "reviewer": {"id": 7, "login": "approver"}}]});
                let rules = Vec::from_iter(
                    self.environments
                        .get(*name)
                        .ok_or(missing)?
                        .has_reviewers
                        .then_some(rule),
                );
                json!({"name": name, "protection_rules": rules})
            }
            ["actions", "runs", run] => {
                let is_waiting = self.waiting_runs.contains(&run.parse().unwrap());
                json!({"status": if is_waiting { "waiting" } else { "completed" }})
            }
            ["actions", "runs", run, "approvals"] => {
                let always = self
                    .environments
                    .iter()
                    .filter(|(_, environment)| environment.is_approved)
                    .map(|(name, _)| (name, "approver"));
                let given = self
                    .approvals
                    .iter()
                    .filter(|(approved_run, ..)| approved_run.to_string() == *run);
                let all = always.chain(given.map(|(_, name, login)| (name, login.as_str())));
                all.map(|(name, login)| json!({"state": "approved", "user": {"login": login}, "environments": [{"name": name}]})).collect()
            }
            ["actions", "workflows", "fleetrun-plan.yml", "runs"] => {
                let runs = self
                    .runs
                    .iter()
                    .rev()
                    .filter(|(_, commit)| **commit == query["head_sha"]);
                json!({"workflow_runs": runs.map(|(id, _)| json!({"id": id})).collect::<Json>()})
            }
            ["collaborators", login, "permission"] => {
                json!({"permission": self.permissions.get(*login).ok_or(missing)?})
            }
            _ => return Err(missing),
        };
        Ok((200, body, None))
    }

    fn write(
        &mut self,
        parts: &[&str],
        Request {
            method, json: body, ..
        }: &Request,
    ) -> Result<Answer, (u16, &'static str)> {
        let text = || {
            body["body"]
                .as_str()
                .filter(|text| text.chars().count() <= 65_536)
                .map(str::to_owned)
                .ok_or((422, "Validation Failed"))
        };
        let mut start = |what: &[&str], status, answer| {
            self.started.push(format!("{} {body}", what.join("/")));
            (status, answer)
        };
        let (status, answer) = match (method.as_str(), parts) {
            ("POST", ["issues", "comments", _, "reactions"]) => start(
                &["reactions"],
                201,
                json!({"id": 1, "content": body["content"]}),
            ),
            ("POST", ["actions", "workflows", rest @ ..])
                if rest == ["fleetrun-apply.yml", "dispatches"] =>
            {
                start(rest, 204, Json::Null)
            }
            (
                "PUT",
                [
                    "actions",
                    "workflows",
                    "fleetrun-wake-up.yml",
                    position @ ("enable" | "disable"),
                ],
            ) => {
                self.is_wake_up_off = *position == "disable";
                (204, Json::Null)
            }
            (method, ["environments" | "rulesets" | "labels", ..]) => {
                return self.change_setting(method, parts, body);
            }
            ("POST", ["actions", "runs", run, "cancel"]) => start(&[run, "cancel"], 202, json!({})),
            ("POST", ["actions", "runs", rest @ ..]) => start(rest, 201, json!({})),
            ("POST", ["issues", number, "comments"]) => {
                self.comments
                    .push((self.login.clone(), text()?, number.parse().unwrap()));
                (201, self.written(self.comments.len()))
            }
            // As on GitHub, a token with write access may edit anyone's comment.
            ("PATCH", ["issues", "comments", id]) => {
                let id: usize = id.parse().unwrap();
                self.comments[id - 1].1 = text()?;
                (200, self.written(id))
            }
            ("POST", ["issues"]) if body["labels"] == json!(["fleetrun:drift"]) => {
                self.issues.push(("open".into(), text()?));
                (201, self.issue(self.issues.len()))
            }
            ("PATCH", ["issues", number]) => {
                let number: usize = number.parse().unwrap();
                self.issues[number - 1] = (body["state"].as_str().unwrap().into(), text()?);
                (200, self.issue(number))
            }
            _ => return Err((404, "Not Found")),
        };
        Ok((status, answer, None))
    }

    fn change_setting(
        &mut self,
        method: &str,
        parts: &[&str],
        body: &Json,
    ) -> Result<Answer, (u16, &'static str)> {
        let path = parts.join("/");
        let (status, answer) = match (method, parts) {
            ("PUT", ["environments", _]) => {
                if self.lacks_enterprise
                    && ["wait_timer", "reviewers", "prevent_self_review"]
                        .iter()
                        .any(|key| body.get(key).is_some())
                {
                    return Err((422, "Failed to create the environment protection rule"));
                }
                let reviewers = body["reviewers"].as_array().into_iter().flatten();
                let reviewers: Vec<_> = reviewers
                    .map(|one| json!({"type": one["type"], "reviewer": {"id": one["id"]}}))
                    .collect();
                let rule = json!({"type": "required_reviewers", "reviewers": reviewers});
                let environment = json!({"protection_rules": [rule], "deployment_branch_policy": body["deployment_branch_policy"]});
                self.settings.insert(path, environment.clone());
                (200, environment)
            }
            ("POST", ["environments", _, "deployment-branch-policies"]) => {
                let listed = self
                    .settings
                    .entry(path)
                    .or_insert(json!({"total_count": 0, "branch_policies": []}));
                let policy = json!({"id": 99, "name": body["name"], "type": "branch"});
                listed["branch_policies"]
                    .as_array_mut()
                    .unwrap()
                    .push(policy.clone());
                (200, policy)
            }
            ("DELETE", ["environments", _, "deployment-branch-policies", id]) => {
                let listed = self.settings.get_mut(&parts[..3].join("/")).unwrap();
                listed["branch_policies"]
                    .as_array_mut()
                    .unwrap()
                    .retain(|policy| policy["id"] != id.parse::<u64>().unwrap());
                (204, Json::Null)
            }
            ("POST", ["rulesets"]) => {
                let branch = body["conditions"]["ref_name"]["include"][0]
                    .as_str()
                    .unwrap();
                self.settings.insert(
                    branch.replace("refs/heads", "rules/branches"),
                    body["rules"].clone(),
                );
                (201, json!({"id": 1, "name": body["name"]}))
            }
            _ => return Err((404, "Not Found")),
        };
        Ok((status, answer, None))
    }

    fn variable(
        &mut self,
        parts: &[&str],
        Request {
            method,
            bearer,
            json: body,
            ..
        }: &Request,
    ) -> Result<Answer, (u16, &'static str)> {
        let holder = if parts[0] == "environments" {
            format!("{}/", parts[1])
        } else {
            String::new()
        };
        let name = format!("{holder}{}", body["name"].as_str().unwrap());
        let answer = match (method.as_str(), self.variables.contains_key(&name)) {
            _ if bearer != APP_TOKEN => {
                return Err((403, "Resource not accessible by integration"));
            }
            ("PATCH", true) => (204, Json::Null, None),
            ("POST", false) => (201, json!({}), None),
            ("POST", true) => return Err((409, "Already exists")),
            _ => return Err((404, "Not Found")),
        };
        self.variables
            .insert(name, body["value"].as_str().unwrap().into());
        Ok(answer)
    }

    fn written(&mut self, id: usize) -> Json {
        let now = self.now();
        self.comment_times.insert(id, now);
        self.comment(id)
    }

    fn comment(&self, id: usize) -> Json {
        let (login, body, pull) = &self.comments[id - 1];
        let updated_at = self
            .comment_times
            .get(&id)
            .map_or("2026-01-01T00:00:00Z", String::as_str);
        json!({"id": id, "body": body, "updated_at": updated_at, "user": {"login": login}, "html_url": format!("https://github.com/acme/fleet/pull/{pull}#issuecomment-{id}")})
    }

    fn issue(&self, number: usize) -> Json {
        json!({"number": number, "state": self.issues[number - 1].0, "body": self.issues[number - 1].1})
    }

    fn pull(&self, number: u64) -> Json {
        let pull = &self.pulls[&number];
        json!({
            "number": number,
            "title": format!("Change {number} for @everyone <!channel>"),
            "state": if pull.merged_at.is_some() { "closed" } else { "open" },
            "merged_at": pull.merged_at,
            "merge_commit_sha": pull.commits.last(),
            "labels": pull.labels.iter().map(|name| json!({"name": name})).collect::<Json>(),
            "head": {"sha": pull.head, "ref": "topic", "repo": {"full_name": if pull.is_fork { "other/fleet" } else { "acme/fleet" }}},
            "base": {"sha": pull.head, "ref": "main", "repo": {"full_name": "acme/fleet"}},
        })
    }
}
