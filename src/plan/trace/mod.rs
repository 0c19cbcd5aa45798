//! Follows the links from each table to the id, and writes the queries that do so in Postgres.
//!
//! | Step | Files |
//! |---|---|
//! | where the id comes from, and which links hold | `roots`, `rules` |
//! | the ways from each occurrence to the id | `paths` |
//! | from changed rows to ids | `lookup`, and `sweep` for those that the clock changes |
//! | from ids back to the rows to read | `narrowing`, `inverse`; `beneath` for a cache on demand |

mod advice;
mod beneath;
mod inverse;
mod lookup;
mod narrowing;
mod paths;
mod roots;
mod rules;
mod sweep;

use std::collections::BTreeMap;

use indexmap::IndexMap;

use self::paths::{Path, Route, Way, hops};
pub use self::roots::key_term;
use self::roots::{Id, is_verbatim};
use self::rules::Rules;
use super::catalog::{Catalog, Oid, Table};
use super::links::{Links, Operator};
use super::{Finds, LinkColumns, Lookup};

/// A lookup that finds more ids than this leads to a full sync.
pub const MAX_IDS: usize = 200_000;

pub struct Tracer<'a> {
    catalog: &'a Catalog,
    links: &'a Links<'a>,
    /// The types of the id's parts.
    key_types: Vec<Oid>,
    /// The rows are those that a top N is chosen from.
    is_top: bool,
    /// By occurrence.
    routes: Vec<Option<Route>>,
    /// Why the occurrences without one have none.
    obstacles: BTreeMap<usize, Obstacle>,
}

/// The first kind is the most telling.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Obstacle {
    /// It completes "the query ...".
    Id(String),
    /// These complete "the table ...".
    Own(String),
    Inherited(String),
}

/// One way in which a table's changed rows are followed.
pub struct Lead {
    pub columns: Vec<String>,
    /// Without it, the values are the id.
    pub lookup: Option<Lookup>,
    /// A row with a NULL among the values leads somewhere too.
    pub takes_null: bool,
    pub description: String,
}

impl<'a> Tracer<'a> {
    /// `key` has the positions of the id's columns in the result. The error completes "the query ...".
    pub fn new(links: &'a Links<'a>, key: &[usize], is_top: bool, catalog: &'a Catalog) -> Result<Self, String> {
        let id = Id::new(links, key, catalog)?;
        let holding = rules::holding(links, |tie, side| id.needs(tie, side));
        let roots = id.roots(links, &holding);
        if let Some(obstacle) = roots.obstacle.as_ref().filter(|_| roots.ways.is_empty()) {
            return Err(obstacle.clone());
        } else if is_top && id.is_null_extended() {
            return Err("has a LIMIT and an id that an outer join may leave NULL. Fix: make that an inner join".into());
        }
        let mut rules = Rules::new(links, &holding);
        let routes = paths::settle(links, &roots.ways, &rules.proved);
        let mut obstacle = |occurrence: usize| match (rules.obstacles.remove(&occurrence), &roots.obstacle) {
            (_, Some(obstacle)) => Obstacle::Id(obstacle.clone()),
            _ if !roots.ways.contains_key(&occurrence)
                && paths::is_past_limits(&rules.proved[occurrence], &routes, links) =>
            {
                Obstacle::Own(
                    "reaches the id in too many ways or steps to follow. Fix: split the query into several caches"
                        .into(),
                )
            }
            (Some(obstacle), _) => Obstacle::Own(obstacle),
            _ if rules.proved[occurrence].is_empty() && !roots.ways.contains_key(&occurrence) => Obstacle::Own(
                "is not joined to the id's table, so each of its rows may bear on every id. Fix: join or correlate it \
                 by an equality, or give that part a cache of its own"
                    .into(),
            ),
            _ => Obstacle::Inherited(
                "is linked only through a table that is not traced, or that walcache's role may not read".into(),
            ),
        };
        let untraced = routes.iter().enumerate().filter(|(_, route)| route.is_none());
        let obstacles = untraced.map(|(occurrence, _)| (occurrence, obstacle(occurrence))).collect();
        let key_types = key.iter().map(|&position| catalog.output[position].1).collect();
        Ok(Self { catalog, links, key_types, is_top, routes, obstacles })
    }

    fn table(&self, occurrence: usize) -> &'a Table {
        self.links.occurrences[occurrence].table
    }

    fn occurrences_of(&self, table: &Table) -> impl Iterator<Item = usize> {
        (0..self.routes.len()).filter(move |&occurrence| self.table(occurrence).oid == table.oid)
    }

    /// How a change of `table` reaches the ids, through all its occurrences.
    pub fn leads(&self, table: &Table) -> Result<Vec<Lead>, Obstacle> {
        let obstacle = self.occurrences_of(table).filter_map(|occurrence| self.obstacles.get(&occurrence)).min();
        let routes = self.occurrences_of(table).filter_map(|occurrence| self.routes[occurrence].as_ref());
        let paths: Vec<_> = routes.flat_map(|route| &route.paths).collect();
        if obstacle.is_some() || paths.is_empty() {
            return Err(obstacle.cloned().unwrap_or(Obstacle::Inherited("cannot be traced to ids".into())));
        }
        // Paths from the same columns share a lookup.
        let mut shared: IndexMap<LinkColumns, Vec<&Path>> = IndexMap::new();
        let mut leads = Vec::new();
        for path in paths {
            match (self.verbatim(path), &path[0].way) {
                (Some(columns), _) => {
                    leads.push(Lead { columns, lookup: None, takes_null: false, description: self.describe(path) })
                }
                (None, Way::Id(ending)) if !ending.joins.is_empty() => leads.push(self.lead(&[path])),
                (None, _) => shared.entry(self.columns(&path[0])).or_default().push(path),
            }
        }
        leads.extend(shared.values().map(|paths| self.lead(paths)));
        Ok(leads)
    }

    /// The columns that are the id as the WAL writes them, if there is no more to `path`.
    fn verbatim(&self, path: &Path) -> Option<Vec<String>> {
        let [leg] = &path[..] else { return None };
        let Way::Id(ending) = &leg.way else { return None };
        let names = ending.terms.iter().zip(&self.key_types).map(|(term, oid)| {
            term.column().filter(|_| is_verbatim(term, *oid, self.links, self.catalog)).map(|it| it.name.clone())
        });
        names.collect::<Option<_>>().filter(|_| hops(path) == 0 && !self.finds_null(&leg.way))
    }

    /// `paths` start from the same columns.
    fn lead(&self, paths: &[&Path]) -> Lead {
        let (row, mut recent) = (self.columns(&paths[0][0]), Vec::new());
        let along = |path: &&Path| self.ids_along(path, self.given_rows(&row, 0), Some(&mut recent));
        let sql = self.distinct(paths.iter().map(along));
        let takes_null = |path: &&Path| {
            let leg = &path[0];
            let is_strict = |way: &Way| match way {
                Way::Link(links) => links.iter().all(|link| link.operator != Operator::NotDistinct),
                Way::Id(_) => !self.finds_null(way),
            };
            !leg.loops.is_empty() || !is_strict(&leg.way) || leg.way.terms().iter().any(|term| term.column().is_none())
        };
        let descriptions = indexmap::IndexSet::<_>::from_iter(paths.iter().map(|path| self.describe(path)));
        Lead {
            columns: row.names.clone(),
            takes_null: paths.iter().any(takes_null),
            description: Vec::from_iter(descriptions).join(", or by "),
            lookup: Some(Lookup {
                sql,
                finds: Finds::Ids,
                row,
                recent,
                hops: paths.iter().map(|path| hops(path)).max().unwrap_or(0),
                is_recursive: paths.iter().any(|path| !path[0].loops.is_empty()),
            }),
        }
    }
}
