//! The workspace's SQLite file: its jobs, and the folders that the user has added.

use std::path::{Path, PathBuf};
use std::time::Duration;

use rusqlite::types::Type;
use rusqlite::{Connection, OptionalExtension, Params, Row, TransactionBehavior, params};
use rusqlite_migration::{M, MigrationDefinitionError, Migrations};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::job::{Job, Kind, name_of};
use crate::error::{Error, Result};

/// The version of the file's format is the number of these that it has been through. None ever changes.
const MIGRATIONS: &[M] = &[M::up(include_str!("migrations/1.sql"))];
/// For another lorakiln that is writing.
const PATIENCE: Duration = Duration::from_secs(30);

#[derive(Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum FolderKind {
    Dataset,
    Models,
}

#[derive(Clone, Serialize)]
pub struct Folder {
    pub id: i64,
    pub kind: FolderKind,
    pub path: PathBuf,
}

impl From<rusqlite::Error> for Error {
    fn from(cause: rusqlite::Error) -> Self {
        Self::Run(format!("The queue's file cannot be used: {cause}. Check that the workspace's disk has room."))
    }
}

pub struct Store(Connection);

/// All that is done through one is kept, or none of it, and no other lorakiln writes meanwhile.
pub struct Transaction<'a>(&'a Connection);

impl Store {
    pub fn open(path: &Path) -> Result<Self> {
        let open = || {
            let mut connection = Connection::open(path)?;
            connection.busy_timeout(PATIENCE)?;
            connection.set_transaction_behavior(TransactionBehavior::Immediate);
            Migrations::from_slice(MIGRATIONS).to_latest(&mut connection)?;
            // Progress is written several times a second, and need not wait for the disk.
            connection.pragma_update(None, "journal_mode", "WAL")?;
            connection.pragma_update(None, "synchronous", "NORMAL")?;
            Ok(Self(connection))
        };
        let shown = path.display();
        open().map_err(|cause| match cause {
            rusqlite_migration::Error::MigrationDefinition(MigrationDefinitionError::DatabaseTooFarAhead) => {
                Error::input(format!("{shown} was written by a later lorakiln. Update lorakiln."))
            }
            rusqlite_migration::Error::RusqliteError { err, .. } => {
                Error::input(format!("{shown} cannot be opened: {err}. Move it away, or give another --workspace."))
            }
            cause => Error::input(format!("{shown} cannot be opened: {cause}. Give another --workspace.")),
        })
    }

    pub fn transact<T>(&mut self, work: impl FnOnce(&Transaction) -> Result<T>) -> Result<T> {
        let transaction = self.0.transaction()?;
        let result = work(&Transaction(&transaction))?;
        transaction.commit()?;
        Ok(result)
    }
}

fn parse<T: DeserializeOwned>(value: Value) -> rusqlite::Result<T> {
    serde_json::from_value(value)
        .map_err(|cause| rusqlite::Error::FromSqlConversionFailure(0, Type::Text, cause.into()))
}

fn job(row: &Row) -> rusqlite::Result<Job> {
    let text = |column| row.get::<_, String>(column);
    Ok(Job {
        id: row.get("id")?,
        kind: parse(text("kind")?.into())?,
        name: text("name")?,
        subject: row.get("subject")?,
        directory: text("directory")?.into(),
        arguments: parse(row.get("arguments")?)?,
        devices: parse(row.get("devices")?)?,
        output: row.get::<_, Option<String>>("output")?.map(PathBuf::from),
        state: parse(text("state")?.into())?,
        status: parse(row.get("status")?)?,
    })
}

impl Transaction<'_> {
    /// In the order in which they start: a short job goes before the runs that wait.
    fn jobs_where(&self, condition: &str, values: impl Params) -> Result<Vec<Job>> {
        let query = format!("SELECT * FROM jobs WHERE {condition} ORDER BY kind = 'train', position");
        Ok(self.0.prepare(&query)?.query_map(values, job)?.collect::<Result<_, _>>()?)
    }

    pub fn job(&self, id: i64) -> Result<Option<Job>> {
        Ok(self.0.query_row("SELECT * FROM jobs WHERE id = ?", [id], job).optional()?)
    }

    pub fn jobs(&self, kind: Kind) -> Result<Vec<Job>> {
        self.jobs_where("kind = ?", [name_of(kind)])
    }

    pub fn running(&self) -> Result<Vec<Job>> {
        self.jobs_where("state = 'running'", [])
    }

    pub fn queued(&self) -> Result<Vec<Job>> {
        self.jobs_where("state = 'queued'", [])
    }

    /// At the end of the queue. It gives `job` its id.
    pub fn add(&self, job: &mut Job) -> Result<()> {
        let Job { kind, name, subject, directory, arguments, devices, state, status, .. } = &*job;
        self.0.execute(
            "INSERT INTO jobs (position, kind, name, subject, directory, arguments, devices, state, status)
            VALUES (0, ?, ?, ?, ?, ?, ?, ?, ?)",
            params![
                name_of(kind),
                name,
                subject,
                directory.to_string_lossy(),
                json!(arguments),
                json!(devices),
                name_of(state),
                json!(status)
            ],
        )?;
        job.id = self.0.last_insert_rowid();
        self.move_to_end(job.id)
    }

    pub fn update(&self, job: &Job) -> Result<()> {
        let output = job.output.as_ref().map(|output| output.to_string_lossy());
        let values = params![json!(job.devices), output, name_of(job.state), json!(job.status), job.id];
        self.0.execute("UPDATE jobs SET devices = ?, output = ?, state = ?, status = ? WHERE id = ?", values)?;
        Ok(())
    }

    pub fn move_to_end(&self, id: i64) -> Result<()> {
        self.0.execute("UPDATE jobs SET position = (SELECT max(position) + 1 FROM jobs) WHERE id = ?", [id])?;
        Ok(())
    }

    pub fn remove(&self, id: i64) -> Result<()> {
        self.0.execute("DELETE FROM jobs WHERE id = ?", [id])?;
        Ok(())
    }

    pub fn folders(&self) -> Result<Vec<Folder>> {
        let folder = |row: &Row| {
            let text = |column| row.get::<_, String>(column);
            Ok(Folder { id: row.get("id")?, kind: parse(text("kind")?.into())?, path: text("path")?.into() })
        };
        Ok(self.0.prepare("SELECT * FROM folders ORDER BY id")?.query_map([], folder)?.collect::<Result<_, _>>()?)
    }

    /// One that is there already keeps its id.
    pub fn add_folder(&self, kind: FolderKind, path: &Path) -> Result<Folder> {
        let query = "INSERT INTO folders (kind, path) VALUES (?, ?) ON CONFLICT DO UPDATE SET kind = kind RETURNING id";
        let id = self.0.query_row(query, params![name_of(kind), path.to_string_lossy()], |row| row.get(0))?;
        Ok(Folder { id, kind, path: path.to_owned() })
    }

    pub fn remove_folder(&self, id: i64) -> Result<()> {
        self.0.execute("DELETE FROM folders WHERE id = ?", [id])?;
        Ok(())
    }
}
