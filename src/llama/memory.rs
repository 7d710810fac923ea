//! The amount of available system memory.

/// `None` if the operating system does not report it.
#[cfg(not(target_os = "ios"))]
pub fn get_available_bytes() -> Option<u64> {
    let mut system = sysinfo::System::new();
    system.refresh_memory();
    let cgroup_bytes = system.cgroup_limits().map_or(u64::MAX, |limits| limits.total_memory.saturating_sub(limits.rss));
    // macOS grows its swap as needed, and underreports available memory.
    let free_bytes = if cfg!(target_os = "macos") { system.total_memory() } else { system.available_memory() };
    (system.total_memory() > 0).then(|| free_bytes.min(cgroup_bytes) + system.free_swap())
}

/// sysinfo calls functions that iOS keeps private.
#[cfg(target_os = "ios")]
pub fn get_available_bytes() -> Option<u64> {
    unsafe extern "C" {
        safe fn os_proc_available_memory() -> usize;
    }
    // The simulator returns 0.
    Some(os_proc_available_memory() as u64).filter(|&bytes| bytes > 0)
}
