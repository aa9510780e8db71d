//! How much of the host's memory this process may still use.

use std::fs;
use std::path::Path;

/// By a control group's controller: its files of the limit and of the use, and the prefix of its statistics.
const VERSIONS: [[&str; 4]; 2] =
    [["", "memory.max", "memory.current", ""], ["memory", "memory.limit_in_bytes", "memory.usage_in_bytes", "total_"]];

/// The least that the machine, control groups and a limit on address space leave. File caches count as free.
pub fn host_free_bytes() -> usize {
    free_under(Path::new("/"))
}

fn free_under(root: &Path) -> usize {
    let kibibytes = |file, name| Some(entry(&root.join(file), name)? << 10);
    let addresses = entry(&root.join("proc/self/limits"), "Max address space");
    let addresses = addresses.map(|limit| limit.saturating_sub(kibibytes("proc/self/status", "VmSize:").unwrap_or(0)));
    let rooms = kibibytes("proc/meminfo", "MemAvailable:").into_iter().chain(addresses).chain(rooms_in_groups(root));
    rooms.min().unwrap_or(isize::MAX as usize)
}

fn rooms_in_groups(root: &Path) -> Vec<usize> {
    let mut rooms = Vec::new();
    for line in fs::read_to_string(root.join("proc/self/cgroup")).unwrap_or_default().lines() {
        let [_, controllers, path] = Vec::from_iter(line.splitn(3, ':'))[..] else { continue };
        for [name, limit, used, prefix] in VERSIONS.iter().filter(|it| controllers.split(',').any(|own| own == it[0])) {
            // A container may see its own group at the top of the mount, and no other.
            rooms.extend(Path::new(path.trim_start_matches('/')).ancestors().filter_map(|group| {
                let group = root.join("sys/fs/cgroup").join(name).join(group);
                let cached = |list| entry(&group.join("memory.stat"), &format!("{prefix}{list}_file ")).unwrap_or(0);
                let most = entry(&group.join(limit), "")?.saturating_add(cached("active") + cached("inactive"));
                Some(most.saturating_sub(entry(&group.join(used), "")?))
            }));
        }
    }
    rooms
}

/// The number after `name`, which starts a line. `None` also for a word such as "max".
fn entry(file: &Path, name: &str) -> Option<usize> {
    let text = fs::read_to_string(file).ok()?;
    text.lines().find_map(|line| line.strip_prefix(name))?.split_whitespace().next()?.parse().ok()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_host_has_what_its_tightest_limit_leaves() {
        let nested = [("a/b/memory.max", "900"), ("a/b/memory.current", "50"), ("a/memory.max", "700")];
        let cached = [("memory.max", "900"), ("memory.current", "800")];
        let cases = [
            ("0::/", vec![("memory.max", "max"), ("memory.current", "5")], 1_024_000),
            ("0::/a/b", [&nested[..], &[("a/memory.current", "100")]].concat(), 600),
            ("0::/", [&cached[..], &[("memory.stat", "inactive_file 30\nactive_file 4")]].concat(), 134),
            (
                "2:cpu:/x\n1:memory:/hidden",
                vec![("memory/memory.limit_in_bytes", "90"), ("memory/memory.usage_in_bytes", "20")],
                70,
            ),
        ];
        for (index, (groups, files, expected)) in cases.into_iter().enumerate() {
            let root = std::env::current_exe().unwrap().with_extension(format!("root{index}"));
            let write = |file: &str, text: &str| {
                fs::create_dir_all(root.join(file).parent().unwrap()).unwrap();
                fs::write(root.join(file), format!("{text}\n")).unwrap();
            };
            files.iter().for_each(|(name, text)| write(&format!("sys/fs/cgroup/{name}"), text));
            write("proc/self/cgroup", groups);
            write("proc/meminfo", "MemAvailable:   1000 kB");
            assert_eq!(free_under(&root), expected);
            write("proc/self/limits", "Max address space         2050      unlimited       bytes");
            write("proc/self/status", "VmSize:\t 2 kB");
            assert_eq!(free_under(&root), 2);
            fs::remove_dir_all(root).unwrap();
        }
    }
}
