//! Spreading the shards' replicas and leaders evenly over the nodes, which are known by their ids.
//!
//! These are pure functions, so every node that has the same facts makes the same choice.

use std::collections::BTreeSet;

/// How many of the sets have a node.
fn load(sets: &[Vec<u64>], node: u64) -> usize {
    sets.iter().filter(|set| set.contains(&node)).count()
}

/// Gives each set `replicas` of the nodes, or all if there are fewer. It keeps the nodes that it can.
pub(crate) fn fill_sets(sets: &mut [Vec<u64>], nodes: &[u64], replicas: usize) {
    sets.iter_mut().for_each(|set| set.retain(|node| nodes.contains(node)));
    for shard in 0..sets.len() {
        while sets[shard].len() > replicas {
            let busiest = sets[shard].iter().copied().max_by_key(|&it| (load(sets, it), it));
            sets[shard].retain(|&node| Some(node) != busiest);
        }
        while sets[shard].len() < replicas
            && let others = nodes.iter().copied().filter(|it| !sets[shard].contains(it))
            && let Some(idlest) = others.min_by_key(|&it| (load(sets, it), it))
        {
            sets[shard].push(idlest);
        }
    }
}

/// Moves as few replicas as it takes for no node to have two more than another. The last shards move
/// first, since the first has every tenant's root.
pub(crate) fn even_out(sets: &mut [Vec<u64>], nodes: &[u64]) {
    while let Some(from) = nodes.iter().copied().max_by_key(|&it| load(sets, it))
        && let Some(to) = nodes.iter().copied().min_by_key(|&it| load(sets, it))
        && load(sets, from) > load(sets, to) + 1
        && let Some(set) = sets.iter_mut().rfind(|set| set.contains(&from) && !set.contains(&to))
    {
        set.retain(|&node| node != from);
        set.push(to);
    }
}

/// A leader for each shard, from its set, given the first shard's. Where every node has every
/// shard, they go round the nodes from that one.
pub(crate) fn choose_leaders(sets: &[&[u64]], first: u64) -> Vec<u64> {
    let mut leaders = vec![first];
    for set in sets.iter().skip(1) {
        let idlest = set.iter().copied().min_by_key(|&it| (leads(&leaders, it), it < first, it));
        leaders.push(idlest.unwrap_or(first));
    }
    // A choice that was the best at its time may have left a later shard only busy nodes.
    while let Some(better) = leaders.iter().find_map(|&node| {
        let (mut changed, below) = (leaders.clone(), leads(&leaders, node) - 1);
        pass_on(sets, &mut changed, node, below, &mut BTreeSet::new()).then_some(changed)
    }) {
        leaders = better;
    }
    leaders
}

fn leads(leaders: &[u64], node: u64) -> usize {
    leaders.iter().filter(|&&it| it == node).count()
}

/// Takes a lead from a node, along a chain of others that ends at one with fewer than `below`.
fn pass_on(
    sets: &[&[u64]],
    leaders: &mut [u64],
    from: u64,
    below: usize,
    seen: &mut BTreeSet<u64>,
) -> bool {
    seen.insert(from);
    for shard in 1..sets.len() {
        for &to in sets[shard] {
            if leaders[shard] == from
                && !seen.contains(&to)
                && (leads(leaders, to) < below || pass_on(sets, leaders, to, below, seen))
            {
                leaders[shard] = to;
                return true;
            }
        }
    }
    false
}

#[cfg(test)]
mod tests {
    use super::*;

    fn spread(counts: impl Iterator<Item = usize> + Clone) -> usize {
        counts.clone().max().unwrap() - counts.min().unwrap()
    }

    #[test]
    fn replicas_and_leaders_stay_even_as_nodes_come_and_go() {
        for (shards, replicas) in [(1, 3), (8, 3), (13, 5), (64, 3)] {
            let mut sets = vec![Vec::new(); shards];
            for count in (3..=16).chain((3..16).rev()) {
                let (nodes, before) = (Vec::from_iter(1..=count), sets.clone());
                fill_sets(&mut sets, &nodes, replicas);
                even_out(&mut sets, &nodes);
                let sizes = sets.iter().map(|set| BTreeSet::from_iter(set).len());
                assert!(sizes.into_iter().all(|it| it == replicas.min(nodes.len())));
                assert!(spread(nodes.iter().map(|&it| load(&sets, it))) <= 1);

                let new = |(set, old): (&Vec<u64>, &Vec<u64>)| {
                    set.iter().filter(|it| !old.contains(it)).count()
                };
                let copied: usize = sets.iter().zip(&before).map(new).sum();
                assert!(count == 3 || copied <= 2 * (shards * replicas).div_ceil(nodes.len()));

                let leaders =
                    choose_leaders(&Vec::from_iter(sets.iter().map(Vec::as_slice)), sets[0][1]);
                assert!(leaders.iter().zip(&sets).all(|(leader, set)| set.contains(leader)));
                assert!(spread(nodes.iter().map(|&it| leads(&leaders, it))) <= 1, "{sets:?}");
            }
        }
    }

    #[test]
    fn shards_that_are_on_every_node_are_led_in_turn_from_the_first_ones_leader() {
        assert_eq!(choose_leaders(&[&[1, 2, 3][..]; 5], 2), [2, 3, 1, 2, 3]);
    }
}
