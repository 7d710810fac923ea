//! Reads the physical cores, their relative speeds and the process's CPU affinity from the operating system.

use std::collections::BTreeMap;
use std::fs;
use std::path::Path;

pub(super) use platform::{read_cores, read_process_affinity};

/// The size of ggml's CPU mask.
pub const MAX_CPU_COUNT: usize = 512;
/// The capacity of the fastest core, on the scale of Linux's `cpu_capacity`.
const FULL_CAPACITY: u32 = 1024;
/// An estimate for an efficiency core whose speed the operating system does not report.
const EFFICIENCY_CAPACITY: u32 = if cfg!(target_vendor = "apple") { FULL_CAPACITY / 3 } else { FULL_CAPACITY / 2 };

#[derive(Debug, Clone, PartialEq)]
pub struct Core {
    /// Its logical CPUs. Empty on a system without affinity masks.
    pub cpus: Vec<usize>,
    /// Its relative speed, up to 1024.
    pub capacity: u32,
}

/// Parses a hexadecimal mask such as `0xfc`, or a list such as `0-3,6`, into indices below `MAX_CPU_COUNT`.
pub fn parse_cpu_mask(mask: &str) -> Option<Vec<usize>> {
    let mut cpus = Vec::new();
    if let Some(digits) = mask.strip_prefix("0x") {
        for (index, digit) in digits.chars().rev().enumerate() {
            let digit = digit.to_digit(16)?;
            cpus.extend((0..4).filter(|bit| digit >> bit & 1 == 1).map(|bit| 4 * index + bit));
        }
    } else {
        for range in mask.split_terminator(',') {
            let (first, last) = range.split_once('-').unwrap_or((range, range));
            let range = first.trim().parse::<usize>().ok()?..=last.trim().parse::<usize>().ok()?.min(MAX_CPU_COUNT);
            cpus.extend((!range.is_empty()).then_some(range)?);
        }
    }
    cpus.iter().all(|&cpu| cpu < MAX_CPU_COUNT).then_some(cpus)
}

/// Reads the online cores from Linux's `/sys/devices`, mounted at `directory`.
pub fn read_sysfs_cores(directory: &Path) -> Option<Vec<Core>> {
    let read_file = |path: &str| fs::read_to_string(directory.join(path)).ok();
    let read_cpu_list = |path: &str| parse_cpu_mask(read_file(path)?.trim());
    // Only Intel's hybrid CPUs have this file. With SMT enabled, their `cpu_capacity` is the same for all cores.
    let intel_performance_cpus = read_cpu_list("cpu_core/cpus");
    let mut capacity_by_cpus = BTreeMap::new();
    for cpu in read_cpu_list("system/cpu/online")? {
        let capacity = match &intel_performance_cpus {
            Some(cpus) if cpus.contains(&cpu) => FULL_CAPACITY,
            Some(_) => EFFICIENCY_CAPACITY,
            None => read_file(&format!("system/cpu/cpu{cpu}/cpu_capacity"))?.trim().parse().ok()?,
        };
        let siblings = read_cpu_list(&format!("system/cpu/cpu{cpu}/topology/thread_siblings_list"));
        capacity_by_cpus.insert(siblings.unwrap_or_else(|| vec![cpu]), capacity);
    }
    Some(capacity_by_cpus.into_iter().map(|(cpus, capacity)| Core { cpus, capacity }).collect())
}

#[cfg(not(any(windows, target_vendor = "apple")))]
mod platform {
    use super::*;

    pub fn read_cores() -> Option<Vec<Core>> {
        read_sysfs_cores(Path::new("/sys/devices"))
    }

    /// The main thread's affinity, which also reflects a container's cpuset.
    pub fn read_process_affinity() -> Option<Vec<usize>> {
        let status = fs::read_to_string("/proc/self/status").ok()?;
        parse_cpu_mask(status.lines().find_map(|line| line.strip_prefix("Cpus_allowed_list:"))?.trim())
    }
}

#[cfg(target_vendor = "apple")]
mod platform {
    use std::ffi::CString;

    use super::*;

    fn read_sysctl(name: &str) -> Option<Vec<u8>> {
        let (name, mut value) = (CString::new(name).ok()?, [0_u8; 64]);
        let mut length = value.len();
        // SAFETY: `name` is NUL-terminated, `value` has `length` bytes, and no new value is passed.
        let status = unsafe {
            libc::sysctlbyname(name.as_ptr(), value.as_mut_ptr().cast(), &mut length, std::ptr::null_mut(), 0)
        };
        (status == 0).then(|| value[..length].to_vec())
    }

    fn read_sysctl_integer(name: &str) -> Option<u32> {
        Some(u32::from_ne_bytes(read_sysctl(name)?.try_into().ok()?))
    }

    pub fn read_cores() -> Option<Vec<Core>> {
        let mut cores = Vec::new();
        for level in 0..read_sysctl_integer("hw.nperflevels")? {
            // Level 0 is the fastest. A lower level is not always slow: the M5 Pro has "Super" and "Performance".
            let name = read_sysctl(&format!("hw.perflevel{level}.name")).unwrap_or_default();
            let is_fast = level == 0 || name.starts_with(b"Performance");
            let core = Core { cpus: Vec::new(), capacity: if is_fast { FULL_CAPACITY } else { EFFICIENCY_CAPACITY } };
            let core_count = read_sysctl_integer(&format!("hw.perflevel{level}.physicalcpu"))?;
            cores.extend(std::iter::repeat_n(core, core_count as usize));
        }
        Some(cores)
    }

    pub fn read_process_affinity() -> Option<Vec<usize>> {
        None
    }
}

#[cfg(windows)]
mod platform {
    use windows_sys::Win32::System::SystemInformation::{
        GetLogicalProcessorInformationEx, RelationProcessorCore, SYSTEM_LOGICAL_PROCESSOR_INFORMATION_EX as Record,
    };
    use windows_sys::Win32::System::Threading::{GetCurrentProcess, GetProcessAffinityMask};

    use super::*;

    fn list_cpus(mask: usize) -> Vec<usize> {
        (0..usize::BITS as usize).filter(|cpu| mask >> cpu & 1 == 1).collect()
    }

    /// `None` on a machine with several processor groups, where CPU indices would be ambiguous.
    pub fn read_cores() -> Option<Vec<Core>> {
        let mut byte_count = 0;
        // SAFETY: with a null buffer, the call only writes the required size.
        unsafe { GetLogicalProcessorInformationEx(RelationProcessorCore, std::ptr::null_mut(), &mut byte_count) };
        // Records are shorter than the struct, so the padding lets the last one be read as a whole struct.
        let mut buffer = vec![0_u64; (byte_count as usize + size_of::<Record>()).div_ceil(size_of::<u64>())];
        let records = buffer.as_mut_ptr().cast::<Record>();
        // SAFETY: the buffer is aligned for a record, and has at least `byte_count` bytes.
        if unsafe { GetLogicalProcessorInformationEx(RelationProcessorCore, records, &mut byte_count) } == 0 {
            return None;
        }
        let (mut cpus_and_classes, mut offset) = (Vec::new(), 0);
        while offset < byte_count as usize {
            // SAFETY: a record starts at `offset`, within the padded buffer, and its relationship is a processor core.
            let (record_size, core) = unsafe {
                let record = records.byte_add(offset).read_unaligned();
                (record.Size, record.Anonymous.Processor)
            };
            if core.GroupMask[0].Group != 0 {
                return None;
            }
            cpus_and_classes.push((list_cpus(core.GroupMask[0].Mask), core.EfficiencyClass));
            offset += record_size as usize;
        }
        let min_class = cpus_and_classes.iter().map(|&(_, class)| class).min()?;
        let create_core = |(cpus, class): (Vec<usize>, u8)| {
            // AMD's compact cores have the lowest class too, but are nearly as fast as the others. They have SMT.
            let is_efficiency_core = class == min_class && cpus.len() == 1;
            Core { cpus, capacity: if is_efficiency_core { EFFICIENCY_CAPACITY } else { FULL_CAPACITY } }
        };
        Some(cpus_and_classes.into_iter().map(create_core).collect())
    }

    pub fn read_process_affinity() -> Option<Vec<usize>> {
        let (mut process_mask, mut system_mask) = (0, 0);
        // SAFETY: the pseudo handle is always valid, and both pointers are to local variables.
        let status = unsafe { GetProcessAffinityMask(GetCurrentProcess(), &mut process_mask, &mut system_mask) };
        (status != 0).then(|| list_cpus(process_mask))
    }
}
