//! One Parquet file, read a column and a page at a time.

use std::fmt::Display;
use std::fs::File;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::path::{Path, PathBuf};

use parquet::basic::{ConvertedType, Type};
use parquet::column::reader::ColumnReader;
use parquet::data_type::ByteArray;
use parquet::file::reader::{FileReader, SerializedFileReader};
use parquet::schema::types::SchemaDescriptor;

use super::manifest::unknown_column;
use crate::error::{Error, Result};

pub struct Shard {
    pub path: PathBuf,
    reader: SerializedFileReader<File>,
}

/// One of the lists of values that a column is stored as.
#[derive(Clone, Copy)]
pub struct Leaf(usize);

/// The `datasets` library stores an image as its file's bytes, or else as its path.
pub struct ImageColumn<'a> {
    pub name: &'a str,
    pub bytes: Option<Leaf>,
    pub path: Option<Leaf>,
}

fn damaged(path: &Path, cause: impl Display) -> Error {
    Error::input(format!("{} cannot be read as Parquet ({cause}). Download it again.", path.display()))
}

/// The parquet crate panics at some kinds of damage.
fn guarded<T>(path: &Path, read: impl FnOnce() -> parquet::errors::Result<T>) -> Result<T> {
    let result = catch_unwind(AssertUnwindSafe(read)).map_err(|_| damaged(path, "it is damaged"))?;
    result.map_err(|cause| damaged(path, cause))
}

impl Shard {
    pub fn open(path: PathBuf) -> Result<Self> {
        let file = File::open(&path).map_err(|cause| Error::unreadable(&path, cause))?;
        Ok(Self { reader: guarded(&path, || SerializedFileReader::new(file))?, path })
    }

    pub fn rows(&self) -> usize {
        let groups = self.reader.metadata().row_groups().iter();
        groups.fold(0, |sum, group| sum.saturating_add(group.num_rows().try_into().unwrap_or(0)))
    }

    fn schema(&self) -> &SchemaDescriptor {
        self.reader.metadata().file_metadata().schema_descr()
    }

    pub fn columns(&self) -> impl Iterator<Item = &str> {
        self.schema().root_schema().get_fields().iter().map(|field| field.name())
    }

    /// The first leaf of `column` that holds text, or else bytes, and that `fits` by its path inside the column.
    fn leaf(&self, column: &str, is_text: bool, fits: impl Fn(&[String]) -> bool) -> Option<Leaf> {
        let place = self.schema().columns().iter().position(|leaf| {
            leaf.path().parts().split_first().is_some_and(|(own, inner)| own == column && fits(inner))
                && leaf.physical_type() == Type::BYTE_ARRAY
                && (leaf.converted_type() == ConvertedType::UTF8) == is_text
        });
        place.map(Leaf)
    }

    /// `option` names a column that does not exist, or does not hold what is `wanted`.
    fn misfit(&self, option: &str, column: &str, wanted: &str) -> Error {
        let columns: Vec<_> = self.columns().collect();
        let what = if columns.contains(&column) { format!("holds no {wanted} in") } else { "has no".into() };
        unknown_column(&self.path, &what, column, option, columns)
    }

    pub fn images<'a>(&self, option: &str, name: &'a str) -> Result<ImageColumn<'a>> {
        let bytes = self.leaf(name, false, |inner| inner.is_empty() || inner == ["bytes"]);
        let path = self.leaf(name, true, |inner| inner.is_empty() || inner == ["path"]);
        bytes.or(path).map(|_| ImageColumn { name, bytes, path }).ok_or_else(|| self.misfit(option, name, "images"))
    }

    /// A column of texts, or of lists of them.
    pub fn texts(&self, option: &str, name: &str) -> Result<Leaf> {
        let leaf = self
            .leaf(name, true, |inner| matches!(inner, [] | [_, _]) && inner.first().is_none_or(|list| list == "list"));
        leaf.ok_or_else(|| self.misfit(option, name, "text"))
    }

    /// Gives the values in each of the first `rows` to `take`: none for a null, and any number for a list.
    pub fn read(&self, leaf: Leaf, rows: usize, mut take: impl FnMut(&[ByteArray]) -> Result<()>) -> Result<()> {
        let mut left = rows;
        for group in 0..self.reader.num_row_groups() {
            if left == 0 {
                break;
            }
            let group = guarded(&self.path, || self.reader.get_row_group(group))?;
            let ColumnReader::ByteArrayColumnReader(mut column) =
                guarded(&self.path, || group.get_column_reader(leaf.0))?
            else {
                return Err(damaged(&self.path, "a column is not of its stated type"));
            };
            for _ in 0..left.min(group.metadata().num_rows().try_into().unwrap_or(0)) {
                let mut defined = Vec::new();
                let mut repeated = Vec::new();
                let mut values = Vec::new();
                let read = || column.read_records(1, Some(&mut defined), Some(&mut repeated), &mut values);
                if guarded(&self.path, read)?.0 == 0 {
                    return Err(damaged(&self.path, "a column is cut short"));
                }
                take(&values)?;
                left -= 1;
            }
        }
        Ok(())
    }

    /// The texts in each of the first `rows`.
    pub fn read_texts(&self, leaf: Leaf, rows: usize) -> Result<Vec<Vec<String>>> {
        let mut all = Vec::new();
        self.read(leaf, rows, |values| {
            let texts = values.iter().map(|value| value.as_utf8().map(str::to_owned));
            all.push(texts.collect::<Result<_, _>>().map_err(|cause| damaged(&self.path, cause))?);
            Ok(())
        })?;
        Ok(all)
    }
}
