/** Gives a diagram its coordinates. ELK does the work, in a worker, so that the page stays alive. */

import "../../vendor/elk/elk-api.js";
import { GROUP_HEADER, cardSize } from "./card.js";

const WORKER = new URL("../../vendor/elk/elk-worker.min.js", import.meta.url);

const SPACING = {
  "elk.spacing.nodeNode": 24,
  "elk.spacing.edgeNode": 14,
  "elk.layered.spacing.nodeNodeBetweenLayers": 22,
  "elk.layered.spacing.edgeNodeBetweenLayers": 12,
};

const ROOT_OPTIONS = {
  ...SPACING,
  "elk.algorithm": "layered",
  "elk.direction": "DOWN",
  "elk.hierarchyHandling": "INCLUDE_CHILDREN",
  "elk.json.shapeCoords": "ROOT",
  "elk.json.edgeCoords": "ROOT",
  "elk.layered.nodePlacement.bk.fixedAlignment": "BALANCED",
  // The defaults for these recurse over the length of the graph, or take many times as long.
  "elk.layered.layering.strategy": "LONGEST_PATH",
  "elk.layered.thoroughness": 1,
  "elk.separateConnectedComponents": false,
};

const GROUP_OPTIONS = {
  ...SPACING,
  "elk.layered.spacing.nodeNodeBetweenLayers": 16,
  "elk.layered.layering.strategy": "LONGEST_PATH",
  "elk.layered.nodePlacement.bk.fixedAlignment": "BALANCED",
  "elk.padding": `[top=${GROUP_HEADER},left=10,bottom=10,right=10]`,
};

/**
 * @typedef {{x: number, y: number, width: number, height: number}} Box
 * @returns The diagram, with a `box` on each of its parts and on the whole, and `points` on each edge.
 */
export async function layOut({ cards, edges, groups }, signal) {
  const ids = new Map([...cards, ...groups, ...edges].map((part, index) => [part, `part${index}`]));
  const members = Map.groupBy(cards, (card) => card.group);
  const nodesIn = (group) => (members.get(group) ?? []).map((card) => ({ id: ids.get(card), ...cardSize(card) }));
  const root = await runElk(
    {
      id: "root",
      layoutOptions: ROOT_OPTIONS,
      children: [
        ...nodesIn(undefined),
        ...groups.map((group) => ({ id: ids.get(group), layoutOptions: GROUP_OPTIONS, children: nodesIn(group) })),
      ],
      edges: edges.map((edge) => ({ id: ids.get(edge), sources: [ids.get(edge.from)], targets: [ids.get(edge.to)] })),
    },
    signal,
  );

  const nodes = root.children.flatMap((child) => [child, ...(child.children ?? [])]);
  const placed = new Map([...nodes, ...root.edges].map((each) => [each.id, each]));
  for (const part of [...cards, ...groups]) part.box = boxOf(placed.get(ids.get(part)));
  for (const edge of edges) {
    const [{ startPoint, bendPoints = [], endPoint }] = placed.get(ids.get(edge)).sections;
    edge.points = [startPoint, ...bendPoints, endPoint];
    edge.box = boxAround(edge.points);
  }
  return { cards, edges, groups, box: boxOf(root) };
}

function runElk(graph, signal) {
  const worker = new Worker(WORKER);
  signal.addEventListener("abort", () => worker.terminate());
  return new Promise((resolve, reject) => {
    worker.onerror = (event) => reject(new Error(event.message ?? "The layout's script did not load."));
    new globalThis.ELK({ workerFactory: () => worker, algorithms: ["layered"] }).layout(graph).then(resolve, reject);
  }).finally(() => worker.terminate());
}

const boxOf = ({ x = 0, y = 0, width, height }) => ({ x, y, width, height });

function boxAround(points) {
  const [xs, ys] = [points.map((point) => point.x), points.map((point) => point.y)];
  const [x, y] = [Math.min(...xs), Math.min(...ys)];
  return { x, y, width: Math.max(...xs) - x, height: Math.max(...ys) - y };
}
