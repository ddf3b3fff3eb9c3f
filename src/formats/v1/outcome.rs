//! How a unit ended, with its plan, as artifacts hold it.

use crate::model::{
    id::UnitId,
    outcome::{Diagnostic, Outcome, Remark, RemarkKind, Status},
    plan::{AttributeEdit, Change, ChangeAction, Delta, FailedCheck, Plan, Shown},
    reason::Reason,
};

stored! {
    pub struct StoredOutcome for Outcome {
        id: UnitId,
        status: StoredStatus,
        plan: Option<StoredPlan>,
        cause: Option<Reason>,
        errors: Vec<StoredDiagnostic>,
        reasons: Vec<String>,
        wave: Option<String>,
        names: Vec<(String, String)>,
        is_cluster: bool,
        protected: Vec<String>,
        remarks: Vec<StoredRemark>,
    }

    pub enum StoredStatus for Status {
        Failed,
        Held,
        Applied,
        Destroyed,
        Changes,
        Deferred,
        NoChanges,
        Skipped,
    }

    pub struct StoredDiagnostic for Diagnostic {
        summary: String,
        detail: String,
        file: Option<String>,
        line: Option<usize>,
    }

    pub struct StoredRemark for Remark {
        kind: StoredRemarkKind,
        text: String,
    }

    enum StoredRemarkKind for RemarkKind {
        Denial,
        Warning,
        Unreviewed,
        Note,
        ToolWarning,
    }

    struct StoredPlan for Plan {
        changes: Vec<StoredChange>,
        drift: Vec<StoredChange>,
        failed_checks: Vec<StoredFailedCheck>,
        errored: bool,
        #[serde(default, skip_serializing_if = "std::ops::Not::not")]
        starts_from_nothing: bool,
        incomplete: bool,
        members: Vec<String>,
    }

    struct StoredChange for Change {
        action: StoredAction,
        address: String,
        kind: Option<String>,
        imported: bool,
        moved_from: Option<String>,
        deposed: bool,
        reason: Option<String>,
        forced_by: Vec<String>,
        edits: Vec<StoredEdit>,
    }

    pub enum StoredAction for ChangeAction {
        Delete,
        Unknown(name: String),
        Replace,
        CreateThenDelete,
        ForgetAndCreate,
        Invoke,
        Forget,
        Update,
        Create,
        Keep,
    }

    struct StoredEdit for AttributeEdit {
        path: String,
        delta: StoredDelta,
        forces_replacement: bool,
    }

    enum StoredDelta for Delta {
        Value(before: StoredShown, after: StoredShown),
        Lines(lines: Vec<(char, String)>),
        Unknown,
        Varies,
    }

    enum StoredShown for Shown {
        Absent,
        Sensitive,
        Hidden,
        Literal(text: String),
        Text(text: String),
        List(items: Vec<StoredShown>),
    }

    struct StoredFailedCheck for FailedCheck {
        address: String,
        message: String,
    }
}
