//! Every decision about running units. `ledger` records what happens, `reconcile` says what may be applied, and
//! `run::next` says what a process is to do next. A laptop and Actions share all of it, apart from `wave`, `job`,
//! `split`, `gate` and `request`, which are about runs and their jobs.

pub mod allowed;
pub mod applied;
pub mod assignment;
pub mod changes;
pub mod cluster_values;
pub mod comment_command;
pub mod doubts;
pub mod failures;
pub mod forecast;
pub mod gate;
pub mod history;
pub mod inputs;
pub mod job;
pub mod ledger;
pub mod moves;
pub mod new_commit;
pub mod notices;
pub mod overview;
pub mod ownership;
pub mod publishing;
pub mod queue;
pub mod reconcile;
pub mod removal;
pub mod removal_plans;
pub mod request;
pub mod result;
pub mod reuse;
pub mod reviews;
pub mod run;
pub mod run_results;
pub mod second_copy;
pub mod shared_state;
pub mod split;
pub mod status;
pub mod steering;
pub mod stepwise;
pub mod unsent;
pub mod upstream;
pub mod wake_up;
pub mod wave;
pub mod why;
