//! The default thread count on heterogeneous CPUs. The core counts are those of the named CPUs, and the capacities are
//! approximate.
#![cfg(feature = "llama")]

use std::fs;
use std::path::Path;

use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use tramline::llama::ContextOptions;
use tramline::llama::cpu_topology::{Core, read_sysfs_cores};
use tramline::llama::thread_count::select_thread_count;

/// The core count, the logical CPUs per core and the `cpu_capacity`.
type Cluster = (usize, usize, u32);

const CORE_I9_13900K: [Cluster; 2] = [(8, 2, 1024), (16, 1, 1024)];

fn create_cores(clusters: &[Cluster]) -> Vec<Core> {
    let mut cpus = 0..;
    let cores = clusters.iter().flat_map(|cluster| std::iter::repeat_n(cluster, cluster.0));
    cores.map(|&(_, cpu_count, capacity)| Core { cpus: cpus.by_ref().take(cpu_count).collect(), capacity }).collect()
}

fn write_file(path: &Path, line: &str) {
    fs::create_dir_all(path.parent().unwrap()).unwrap();
    fs::write(path, format!("{line}\n")).unwrap();
}

/// Writes the topology as Linux exposes it in `/sys/devices`.
fn write_sysfs(clusters: &[Cluster], intel_performance_cpus: Option<&str>) -> tempfile::TempDir {
    let (directory, cores) = (tempfile::tempdir().unwrap(), create_cores(clusters));
    let cpu_directory = directory.path().join("system/cpu");
    for Core { cpus, capacity } in &cores {
        let siblings = Vec::from_iter(cpus.iter().map(usize::to_string)).join(",");
        for cpu in cpus {
            write_file(&cpu_directory.join(format!("cpu{cpu}/cpu_capacity")), &capacity.to_string());
            write_file(&cpu_directory.join(format!("cpu{cpu}/topology/thread_siblings_list")), &siblings);
        }
    }
    write_file(&cpu_directory.join("online"), &format!("0-{}", cores.last().unwrap().cpus.last().unwrap()));
    intel_performance_cpus.into_iter().for_each(|cpus| write_file(&directory.path().join("cpu_core/cpus"), cpus));
    directory
}

fn read_topology(clusters: &[Cluster], intel_performance_cpus: Option<&str>) -> Vec<Core> {
    read_sysfs_cores(write_sysfs(clusters, intel_performance_cpus).path()).unwrap()
}

#[test]
fn the_slowest_tier_is_excluded_unless_it_has_most_of_the_throughput() {
    let cases: [(&str, &[Cluster], Option<usize>); 11] = [
        ("Apple M1", &[(4, 1, 341), (4, 1, 1024)], Some(4)),
        ("Apple M4", &[(6, 1, 341), (4, 1, 1024)], Some(4)),
        ("Apple A17", &[(4, 1, 341), (2, 1, 1024)], Some(2)),
        ("RK3588", &[(4, 1, 414), (2, 1, 1002), (2, 1, 1024)], Some(4)),
        ("Snapdragon 8 Gen 3", &[(2, 1, 379), (3, 1, 923), (2, 1, 867), (1, 1, 1024)], Some(6)),
        ("Tensor G1", &[(4, 1, 160), (2, 1, 498), (2, 1, 1024)], Some(4)),
        ("Helio G99", &[(6, 1, 380), (2, 1, 1024)], Some(8)),
        ("one tier at two frequencies", &[(2, 1, 380), (2, 1, 410), (4, 1, 1024)], Some(4)),
        ("Snapdragon 8 Elite", &[(6, 1, 765), (2, 1, 1024)], None),
        ("Ryzen 9 7950X", &[(16, 2, 1024)], None),
        ("one core", &[(1, 1, 1024)], None),
    ];
    for (name, clusters, expected) in cases {
        assert_eq!(select_thread_count(&read_topology(clusters, None), None), expected, "{name}");
    }
}

#[test]
fn intel_core_types_are_read_from_the_pmu_and_smt_siblings_count_once() {
    assert_eq!(select_thread_count(&read_topology(&CORE_I9_13900K, Some("0-15")), None), Some(8));
    let core_i7_1255u = [(2, 2, 1024), (8, 1, 1024)];
    assert_eq!(select_thread_count(&read_topology(&core_i7_1255u, Some("0-3")), None), Some(10));
}

#[test]
fn only_cores_in_the_affinity_mask_count() {
    let cores = read_topology(&CORE_I9_13900K, Some("0-15"));
    for (cpus, expected) in [(0..16, None), (16..32, None), (6..32, Some(5)), (14..24, Some(9)), (40..48, None)] {
        assert_eq!(select_thread_count(&cores, Some(&Vec::from_iter(cpus.clone()))), expected, "{cpus:?}");
    }
}

#[test]
fn offline_cpus_are_skipped_and_an_incomplete_topology_is_unknown() {
    let directory = write_sysfs(&[(4, 1, 300), (6, 1, 1024)], None);
    write_file(&directory.path().join("system/cpu/online"), "0-4,6-9");
    assert_eq!(select_thread_count(&read_sysfs_cores(directory.path()).unwrap(), None), Some(5));
    fs::remove_file(directory.path().join("system/cpu/cpu9/cpu_capacity")).unwrap();
    assert_eq!(read_sysfs_cores(directory.path()), None);
    assert_eq!(read_sysfs_cores(&directory.path().join("missing")), None);
}

#[test]
fn an_explicit_thread_count_is_limited_only_by_the_available_cpus() {
    let get_thread_count = |thread_count, cpu_affinity: &[usize]| {
        ContextOptions { thread_count, cpu_affinity: cpu_affinity.into(), ..Default::default() }.get_thread_count()
    };
    let cpu_count = num_cpus::get();
    assert_eq!(get_thread_count(Some(1), &[]), 1);
    assert_eq!(get_thread_count(Some(cpu_count + 1), &[]), cpu_count);
    assert_eq!(get_thread_count(Some(cpu_count), &[0]), 1);
    assert!((1..=cpu_count).contains(&get_thread_count(None, &[])));
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Default::default() })]

    #[test]
    fn every_core_of_the_fastest_type_gets_a_thread(
        clusters in prop::collection::vec((1..9_usize, 1..3_usize, 0..=1024_u32), 1..5),
    ) {
        let cores = create_cores(&clusters);
        let max_capacity = cores.iter().map(|core| core.capacity).max().unwrap();
        let fastest_count = cores.iter().filter(|core| core.capacity == max_capacity).count();
        let thread_count = select_thread_count(&cores, None).unwrap_or(cores.len());
        prop_assert!((fastest_count..=cores.len()).contains(&thread_count));
    }
}
