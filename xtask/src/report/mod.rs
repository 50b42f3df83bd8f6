//! The performance page's tables and chart, generated from the recorded results.

mod chart;
mod results;
mod tables;

use std::{fs, path::PathBuf};

use anyhow::{Context, Result};

use self::results::Results;
use crate::root;

/// The recorded results, below the workspace's folder.
pub const RESULTS: &str = "benches/results/h100.jsonl";

/// Replaces what stands between `<!-- name -->` and the next `<!-- end -->`.
fn fill(page: &str, name: &str, table: &str) -> Option<String> {
    let marker = format!("<!-- {name} -->");
    let (before, rest) = page.split_once(&marker)?;
    Some(format!("{before}{marker}\n\n{table}\n{}", &rest[rest.find("<!-- end -->")?..]))
}

fn generate() -> Result<[(PathBuf, String); 2]> {
    let results = Results::parse(&fs::read_to_string(root().join(RESULTS))?).context(RESULTS)?;
    let path = root().join("docs/performance.md");
    let mut page = fs::read_to_string(&path)?;
    for (name, table) in tables::all(&results) {
        page = fill(&page, name, &table)
            .with_context(|| format!("the page has no place for {name}"))?;
    }
    Ok([(path.with_extension("svg"), chart::draw(&results)), (path, page)])
}

/// Brings the page and the chart up to date.
pub fn write() -> Result<()> {
    generate()?.into_iter().try_for_each(|(path, text)| Ok(fs::write(path, text)?))
}

#[cfg(test)]
mod tests {
    #[test]
    fn the_page_shows_the_recorded_results() {
        for (path, text) in super::generate().unwrap() {
            let current = std::fs::read_to_string(&path).unwrap();
            assert!(
                current.lines().eq(text.lines()),
                "run `cargo xtask report`: {path:?} is stale"
            );
        }
    }
}
