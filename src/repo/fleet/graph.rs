//! Which unit needs which. No walk here recurses, so a chain of needs may be of any length.

use std::{
    collections::{BTreeMap, HashMap, HashSet, VecDeque},
    sync::OnceLock,
};

use petgraph::{
    Direction,
    algo::kosaraju_scc,
    graph::{DiGraph, EdgeReference, NodeIndex},
    visit::EdgeRef,
};

use super::unit::{Need, Unit};
use crate::model::id::UnitId;

/// A fleet's units, with an edge for each need whose unit exists.
pub struct UnitGraph {
    /// The nodes are in the order of their ids. An edge leads from a unit to one that it needs, and holds the position
    /// of that need in the unit's `needs`.
    graph: DiGraph<Unit, usize>,
    nodes: HashMap<UnitId, NodeIndex>,
    /// The position of each node in `in_order`.
    positions: OnceLock<HashMap<NodeIndex, usize>>,
}

/// Which needs a walk follows.
#[derive(Clone, Copy)]
pub enum Along {
    EveryNeed,
    /// Leaves out the needs that only set the order.
    ConsumedOutputs,
}

impl Along {
    fn follows(self, need: &Need) -> bool {
        match self {
            Self::EveryNeed => true,
            Self::ConsumedOutputs => !need.used.is_nothing(),
        }
    }
}

impl UnitGraph {
    pub(super) fn of(units: &BTreeMap<UnitId, Unit>) -> Self {
        let mut graph = DiGraph::new();
        let mut nodes = HashMap::with_capacity(units.len());
        for (id, unit) in units {
            nodes.insert(id.clone(), graph.add_node(unit.clone()));
        }
        // petgraph lists a node's newest edge first. Adding the edges backwards makes it list a unit's needs as they
        // are written, and its dependents in the order of their ids.
        for (id, unit) in units.iter().rev() {
            for (position, need) in unit.needs.iter().enumerate().rev() {
                if let Some(needed) = nodes.get(&need.unit) {
                    graph.add_edge(nodes[id], *needed, position);
                }
            }
        }
        Self {
            graph,
            nodes,
            positions: OnceLock::new(),
        }
    }

    /// The units that need `id` directly, in the order of their ids. A unit comes once for each such need.
    pub fn dependents<'a>(
        &'a self,
        id: &UnitId,
    ) -> impl Iterator<Item = (&'a Unit, &'a Need)> + use<'a> {
        let node = self.nodes.get(id).copied();
        let edges = node
            .into_iter()
            .flat_map(|node| self.graph.edges_directed(node, Direction::Incoming));
        edges.map(|edge| self.unit_and_need(edge))
    }

    /// Every unit that needs one of `of`, directly or not, breadth first. Each comes once, with the need by which it
    /// was reached first. The units of `of` are left out.
    pub fn downstream<'a, 'b>(
        &'a self,
        of: impl IntoIterator<Item = &'b UnitId>,
        along: Along,
    ) -> Vec<(&'a Unit, &'a Need)> {
        let mut queue: VecDeque<NodeIndex> = of
            .into_iter()
            .filter_map(|id| self.nodes.get(id).copied())
            .collect();
        let mut seen: HashSet<NodeIndex> = queue.iter().copied().collect();
        let mut found = Vec::new();
        while let Some(node) = queue.pop_front() {
            for edge in self.graph.edges_directed(node, Direction::Incoming) {
                let (dependent, need) = self.unit_and_need(edge);
                if along.follows(need) && seen.insert(edge.source()) {
                    found.push((dependent, need));
                    queue.push_back(edge.source());
                }
            }
        }
        found
    }

    /// Every unit that `of` needs, directly or not, the nearest first. The walk enters only units that pass, and `of`
    /// itself is left out.
    pub fn upstream<'a>(&'a self, of: &UnitId, passes: impl Fn(&Unit) -> bool) -> Vec<&'a Unit> {
        let Some(&start) = self.nodes.get(of) else {
            return Vec::new();
        };
        let mut queue = VecDeque::from([start]);
        let mut seen = HashSet::from([start]);
        let mut found = Vec::new();
        while let Some(node) = queue.pop_front() {
            for needed in self.graph.neighbors(node) {
                if seen.insert(needed) && passes(&self.graph[needed]) {
                    found.push(&self.graph[needed]);
                    queue.push_back(needed);
                }
            }
        }
        found
    }

    /// Every unit, after the units that it needs. The units of one cycle come in any order.
    pub fn in_order(&self) -> Vec<&Unit> {
        self.components()
            .into_iter()
            .flatten()
            .map(|node| &self.graph[node])
            .collect()
    }

    /// These units alone, as `in_order` has them.
    pub fn sorted<'b>(&self, ids: impl Iterator<Item = &'b UnitId>) -> Vec<&Unit> {
        let positions = self
            .positions
            .get_or_init(|| self.components().into_iter().flatten().zip(0..).collect());
        let mut nodes: Vec<NodeIndex> = ids.filter_map(|id| self.nodes.get(id).copied()).collect();
        nodes.sort_by_key(|node| positions[node]);
        nodes.into_iter().map(|node| &self.graph[node]).collect()
    }

    /// Cycles that share no unit: at least one, if the graph has any. Each unit comes with its need of the next one.
    pub fn cycles(&self) -> Vec<Vec<(&Unit, &Need)>> {
        // Each blocked unit needs a blocked unit, so following those needs leads to a cycle.
        let blocked = self.blocked_by_cycles();
        let mut seen = HashSet::new();
        let mut cycles = Vec::new();
        for start in self
            .graph
            .node_indices()
            .filter(|node| blocked.contains(node))
        {
            let mut walk = Vec::new();
            let mut node = start;
            while seen.insert(node)
                && let Some(edge) = self
                    .graph
                    .edges(node)
                    .find(|edge| blocked.contains(&edge.target()))
            {
                walk.push(edge);
                node = edge.target();
            }
            // A walk that ends on a unit of an earlier walk has found no new cycle.
            if let Some(first) = walk.iter().position(|edge| edge.source() == node) {
                cycles.push(
                    walk[first..]
                        .iter()
                        .map(|edge| self.unit_and_need(*edge))
                        .collect(),
                );
            }
        }
        cycles
    }

    /// The units that are on a cycle, or that need such a unit, directly or not.
    fn blocked_by_cycles(&self) -> HashSet<NodeIndex> {
        let mut blocked = HashSet::new();
        for component in self.components() {
            let node = component[0];
            let is_cycle = component.len() > 1 || self.graph.contains_edge(node, node);
            if is_cycle
                || self
                    .graph
                    .neighbors(node)
                    .any(|needed| blocked.contains(&needed))
            {
                blocked.extend(component);
            }
        }
        blocked
    }

    /// The groups of units that need each other, each after the groups that it needs. A unit on no cycle is alone.
    fn components(&self) -> Vec<Vec<NodeIndex>> {
        // `tarjan_scc` would recurse.
        kosaraju_scc(&self.graph)
    }

    /// The unit that `edge` starts from, and the need that it stands for.
    fn unit_and_need(&self, edge: EdgeReference<'_, usize>) -> (&Unit, &Need) {
        let unit = &self.graph[edge.source()];
        (unit, &unit.needs[*edge.weight()])
    }
}

#[cfg(test)]
mod tests {
    use std::sync::Arc;

    use itertools::Itertools;

    use super::*;
    use crate::{model::output::OutputNames, repo::fleet::unit::Link, testing::fleet};

    /// In `a:b,~c b c`, the unit `a` consumes outputs of `b`, and only comes after `c`.
    fn graph(text: &str) -> UnitGraph {
        let config = "version: 1\nstages: {app: {root: app, scope: fleet}}";
        let fleet = fleet(&[("fleetrun.yaml", config), ("app/main.tf", "")]);
        let model = fleet.units.values().next().unwrap();
        let need = |name: &str| Need {
            unit: UnitId::new(name.trim_start_matches('~')),
            used: if name.starts_with('~') {
                OutputNames::nothing()
            } else {
                OutputNames::All
            },
            link: Link::State,
            place: Arc::new(model.config.at.place()),
        };
        let mut units = BTreeMap::new();
        for word in text.split(' ') {
            let (id, needs) = word.split_once(':').unwrap_or((word, ""));
            let mut unit = model.clone();
            let draft = &mut Arc::make_mut(&mut unit.0).draft;
            draft.id = UnitId::new(id);
            draft.needs = needs.split_terminator(',').map(need).collect();
            units.insert(UnitId::new(id), unit);
        }
        UnitGraph::of(&units)
    }

    fn ids(units: Vec<&Unit>) -> String {
        units.iter().map(|unit| &unit.id).join(" ")
    }

    fn needs<'a>(found: impl IntoIterator<Item = (&'a Unit, &'a Need)>) -> String {
        found
            .into_iter()
            .map(|(unit, need)| format!("{}:{}", unit.id, need.unit))
            .join(" ")
    }

    #[test]
    fn walks_go_breadth_first() {
        let graph = graph("a b:~a c:a,gone d:c,b e:b f:e,d");
        let [a, c, f, gone] = ["a", "c", "f", "gone"].map(UnitId::new);
        for (found, expected) in [
            (needs(graph.dependents(&a)), "b:a c:a"),
            (needs(graph.dependents(&gone)), ""),
            (
                needs(graph.downstream([&a], Along::EveryNeed)),
                "b:a c:a d:b e:b f:d",
            ),
            (
                needs(graph.downstream([&a], Along::ConsumedOutputs)),
                "c:a d:c f:d",
            ),
            (
                needs(graph.downstream([&a, &c], Along::EveryNeed)),
                "b:a d:c e:b f:d",
            ),
            (ids(graph.upstream(&f, |_| true)), "e d b c a"),
            (
                ids(graph.upstream(&f, |unit| unit.id.as_str() != "d")),
                "e b a",
            ),
        ] {
            assert_eq!(found, expected);
        }
    }

    #[test]
    fn a_unit_comes_after_its_needs() {
        assert_eq!(ids(graph("a:c b c:b,gone").in_order()), "b c a");
        let with_cycle = ids(graph("a:b b:c c:b,d d").in_order());
        assert!(
            ["d b c a", "d c b a"].contains(&with_cycle.as_str()),
            "{with_cycle}"
        );
    }

    #[test]
    fn each_cycle_is_found_once() {
        for (text, expected) in [
            ("a:b b:gone", ""),
            ("a:a", "a:a"),
            ("a:c b:d,c c:b d e:b", "c:b b:c"),
            ("a:b b:a c:d d:c", "a:b b:a, c:d d:c"),
        ] {
            assert_eq!(
                graph(text).cycles().into_iter().map(needs).join(", "),
                expected,
                "{text}"
            );
        }
    }

    #[test]
    fn a_long_chain_does_not_overflow_the_stack() {
        let graph = graph(
            &(0..30_000)
                .map(|number| format!("{number}:{}", number + 1))
                .join(" "),
        );
        assert_eq!(graph.in_order().len(), 30_000);
        assert_eq!(graph.upstream(&UnitId::new("0"), |_| true).len(), 29_999);
        assert_eq!(
            graph
                .downstream([&UnitId::new("29999")], Along::EveryNeed)
                .len(),
            29_999
        );
        assert!(graph.cycles().is_empty());
    }
}
