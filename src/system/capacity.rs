//! How many units this machine can run at once.

use sysinfo::{ProcessRefreshKind, ProcessesToUpdate, System};

/// A plan with the aws provider peaks at about 0.9 GB.
const BYTES_FOR_A_UNIT: u64 = 1 << 30;

pub fn usual_jobs() -> usize {
    let cores = std::thread::available_parallelism().map_or(1, usize::from);
    jobs_for(cores, free_bytes())
}

fn jobs_for(cores: usize, free_bytes: Option<u64>) -> usize {
    // The tools mostly wait on the network.
    let by_cores = cores.clamp(4, 16);
    let by_memory = free_bytes.map_or(u64::MAX, |bytes| bytes / BYTES_FOR_A_UNIT);
    by_memory.clamp(1, by_cores as u64) as usize
}

/// A container sees the host's memory, and is killed at the limit of its control group.
fn free_bytes() -> Option<u64> {
    let mut system = System::new().ok()?;
    system.refresh_memory();
    let pid = sysinfo::get_current_pid().ok()?;
    system.refresh_processes_specifics(
        ProcessesToUpdate::Some(&[pid]),
        false,
        ProcessRefreshKind::nothing(),
    );
    let limits = system
        .process(pid)?
        .cgroup_limits()
        .or_else(|| system.cgroup_limits());
    // The group's free memory leaves out the file cache, which the kernel gives up when it must.
    let in_group = limits.map_or(u64::MAX, |limits| {
        limits.total_memory.saturating_sub(limits.rss)
    });
    let on_host = Some(system.available_memory()).filter(|bytes| *bytes > 0)?;
    Some(on_host.min(in_group))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_scarcer_of_cores_and_memory_decides() {
        let jobs = |cores, gigabytes: u64| jobs_for(cores, Some(gigabytes << 30));
        assert_eq!(
            [jobs(2, 7), jobs(64, 256), jobs(64, 3), jobs(4, 0)],
            [4, 16, 3, 1]
        );
    }
}
