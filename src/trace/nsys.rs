//! Nsight Systems' SQLite export. It has no table for events of a kind that did not occur.

use std::{
    collections::{BTreeMap, HashMap},
    env,
    path::Path,
    process::Command,
};

use anyhow::{Context, Result, ensure};
use rusqlite::{Connection, OpenFlags, Row};

use super::events::{Call, Catalogue, Event, GRAPH, Process, Range, label};

const NANOSECOND: f64 = 1e-9;
/// A thread's global id is its process's, with the thread's number in these bits.
const THREAD_BITS: i64 = (1 << 24) - 1;
/// The variables in which launchers give a process's rank and the job's size. No other is read.
const LAUNCHERS: [(&str, &str); 4] = [
    ("RANK", "WORLD_SIZE"),
    ("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE"),
    ("PMI_RANK", "PMI_SIZE"),
    ("SLURM_PROCID", "SLURM_NTASKS"),
];

/// Exports a `.nsys-rep` to a temporary folder, and reads that.
pub fn convert(path: &Path, catalogue: &Catalogue) -> Result<Vec<Process>> {
    let folder = tempfile::tempdir()?;
    let export = folder.path().join("export.sqlite");
    let mut nsys = Command::new(env::var_os("NSYS").unwrap_or("nsys".into()));
    nsys.args(["export", "--type=sqlite", "--output"]).arg(&export).arg(std::path::absolute(path)?);
    let ran = nsys
        .output()
        .context("a .nsys-rep needs nsys on PATH or in NSYS, or else nsys export --type=sqlite FILE")?;
    ensure!(
        ran.status.success() && export.exists(),
        "nsys cannot export it: it is damaged, or a newer nsys wrote it"
    );
    read(&export, catalogue)
}

struct Export(Connection);

impl Export {
    fn has(&self, table: &str) -> Result<bool> {
        let tables = "SELECT count(*) FROM sqlite_master WHERE type = 'table' AND name = ?";
        self.0.query_row(tables, [table], |row| row.get(0)).context("it is cut short or damaged")
    }

    /// Calls `each` with the `columns` of a table's rows. `rest` ends the query.
    fn rows(
        &self,
        columns: &str,
        table: &str,
        rest: &str,
        mut each: impl FnMut(&Row) -> Result<()>,
    ) -> Result<()> {
        if !self.has(table)? {
            return Ok(());
        }
        let damaged = || format!("its table {table} is cut short or damaged");
        let mut query =
            self.0.prepare(&format!("SELECT {columns} FROM {table} {rest}")).with_context(damaged)?;
        let mut rows = query.query([])?;
        while let Some(row) = rows.next().with_context(damaged)? {
            each(row)?;
        }
        Ok(())
    }

    fn first<T: rusqlite::types::FromSql>(&self, column: &str, table: &str, rest: &str) -> Result<Option<T>> {
        let mut found = None;
        self.rows(column, table, &format!("{rest} LIMIT 1"), |row| {
            found = row.get(0)?;
            Ok(())
        })?;
        Ok(found)
    }

    /// The number in one variable of the traced command's environment.
    fn variable(&self, name: &str) -> Result<Option<usize>> {
        let filter = format!("WHERE name GLOB '*ENVIRONMENT_VARIABLE' AND value GLOB '{name}=*'");
        let setting: Option<String> = self.first("value", "META_DATA_CAPTURE", &filter)?;
        Ok(setting.and_then(|setting| setting[name.len() + 1..].trim_matches('"').parse().ok()))
    }

    /// The events of each GPU and process.
    fn events(&self, catalogue: &Catalogue) -> Result<BTreeMap<(i64, i64), Vec<Event>>> {
        let mut launches: Vec<((i64, i64), f64)> = Vec::new();
        let known = "WHERE globalTid NOT NULL AND correlationId NOT NULL";
        self.rows("globalTid, correlationId, start", "CUPTI_ACTIVITY_KIND_RUNTIME", known, |row| {
            launches.push(((row.get::<_, i64>(0)? & !THREAD_BITS, row.get(1)?), time(row, 2)?));
            Ok(())
        })?;
        launches.sort_unstable_by_key(|&(launch, _)| launch);

        let mut events: BTreeMap<_, Vec<Event>> = BTreeMap::new();
        for kind in ["KERNEL", "MEMCPY", "MEMSET", "GRAPH_TRACE"] {
            let table = format!("CUPTI_ACTIVITY_KIND_{kind}");
            catalogue.admit(self.first::<u32>("count(*)", &table, "")?.unwrap_or(0) as usize)?;
            let own = if kind == "KERNEL" { "demangledName, 1.0 * gridX * gridY * gridZ" } else { "0, 0" };
            let columns = format!(
                "start, end, deviceId, ifnull(globalPid, 0), ifnull(correlationId, -1), streamId, {own}"
            );
            let mut activities: HashMap<i64, u32> = HashMap::new();
            self.rows(&columns, &table, "WHERE end >= start", |row| {
                let name: i64 = row.get(6)?;
                let activity = match (activities.get(&name), kind) {
                    (Some(&known), _) => known,
                    (_, "KERNEL") => catalogue.kernel(&self.string(name)?, Call::default())?,
                    (_, "GRAPH_TRACE") => catalogue.kernel(GRAPH, Call::default())?,
                    _ => catalogue.copy(&kind.to_lowercase())?,
                };
                activities.insert(name, activity);
                let start = time(row, 0)?;
                let process = row.get(3)?;
                let launch = launches.binary_search_by_key(&(process, row.get(4)?), |&(launch, _)| launch);
                events.entry((row.get(2)?, process)).or_default().push(Event {
                    start,
                    end: time(row, 1)?,
                    launched: launch.map_or(start, |place| launches[place].1),
                    activity,
                    stream: row.get::<_, i64>(5)? as u32,
                    blocks: row.get(7)?,
                    ..Event::default()
                });
                Ok(())
            })?;
        }
        Ok(events)
    }

    fn string(&self, id: i64) -> Result<String> {
        let bytes: Option<Vec<u8>> =
            self.first("CAST(value AS BLOB)", "StringIds", &format!("WHERE id = {id}"))?;
        Ok(String::from_utf8_lossy(&bytes.context("a kernel's name is missing from it")?).into_owned())
    }

    /// Each process's NVTX ranges, without those of NCCL's calls and PyTorch's operators.
    fn ranges(&self, catalogue: &Catalogue) -> Result<HashMap<i64, Vec<Range>>> {
        let mut ranges: HashMap<i64, Vec<Range>> = HashMap::new();
        let name = "ifnull(text, value)";
        let rest = format!(
            "LEFT JOIN StringIds ON id = textId WHERE end > start AND globalTid NOT NULL \
             AND {name} NOT GLOB 'nccl*' AND {name} NOT GLOB '*op_id = *'"
        );
        self.rows(&format!("start, end, globalTid, CAST({name} AS BLOB)"), "NVTX_EVENTS", &rest, |row| {
            catalogue.admit(1)?;
            let name = label(&String::from_utf8_lossy(row.get_ref(3)?.as_blob()?));
            let range = Range { name, start: time(row, 0)?, end: time(row, 1)? };
            ranges.entry(row.get::<_, i64>(2)? & !THREAD_BITS).or_default().push(range);
            Ok(())
        })?;
        Ok(ranges)
    }
}

fn time(row: &Row, column: usize) -> Result<f64> {
    Ok(row.get::<_, i64>(column)? as f64 * NANOSECOND)
}

/// A process for each process and GPU in the file, in the order of the GPUs.
pub fn read(path: &Path, catalogue: &Catalogue) -> Result<Vec<Process>> {
    let flags = OpenFlags::SQLITE_OPEN_READ_ONLY | OpenFlags::SQLITE_OPEN_NO_MUTEX;
    let export = Export(Connection::open_with_flags(std::path::absolute(path)?, flags)?);
    ensure!(export.has("StringIds")?, "it is a database, but not one that Nsight Systems exported");
    let mut job = (None, None);
    for (rank, size) in LAUNCHERS {
        if job.0.is_none() {
            job = (export.variable(rank)?, export.variable(size)?);
        }
    }
    let host: Option<String> = export.first("value", "TARGET_INFO_SYSTEM_ENV", "WHERE name = 'Hostname'")?;
    let device: Option<String> = export.first("name", "TARGET_INFO_GPU", "")?;
    let origin: Option<i64> = export.first("utcEpochNs", "TARGET_INFO_SESSION_START_TIME", "")?;
    let ranges = export.ranges(catalogue)?;
    let process = |((_, process), events)| Process {
        rank: job.0,
        world_size: job.1,
        host: host.as_deref().map(label),
        device: device.as_deref().map(label),
        origin: origin.unwrap_or(0) as f64 * NANOSECOND,
        events,
        ranges: ranges.get(&process).cloned().unwrap_or_default(),
        ..Process::default()
    };
    Ok(export.events(catalogue)?.into_iter().map(process).collect())
}
