//! Graph algorithms for grammar analysis. Chains of rules can be long, so nothing here recurses.

use super::{GrammarError, check_cancellation};

/// Kosaraju's algorithm. Returns each node's strongly connected component, numbered in topological order.
pub(super) fn find_strong_components(mut successors: Vec<Vec<usize>>) -> Result<Vec<usize>, GrammarError> {
    let node_count = successors.len();
    let mut predecessors = vec![Vec::new(); node_count];
    for (node, successors) in successors.iter().enumerate() {
        successors.iter().for_each(|&successor| predecessors[successor].push(node));
    }

    let (mut postorder, mut is_visited, mut path) = (Vec::new(), vec![false; node_count], Vec::new());
    for root in 0..node_count {
        let mut next = Some(root);
        loop {
            check_cancellation()?;
            match next {
                Some(node) if !std::mem::replace(&mut is_visited[node], true) => path.push(node),
                Some(_) => {}
                None => postorder.extend(path.pop()),
            }
            let Some(&node) = path.last() else { break };
            next = successors[node].pop();
        }
    }

    let mut components = vec![None; node_count];
    for (component, &root) in postorder.iter().rev().enumerate() {
        let mut pending = vec![root];
        while let Some(node) = pending.pop() {
            check_cancellation()?;
            if components[node].is_none() {
                components[node] = Some(component);
                pending.extend(&predecessors[node]);
            }
        }
    }
    Ok(components.into_iter().flatten().collect())
}
