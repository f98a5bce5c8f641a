/** The views of a function's graph and of its sharding. */

export { GraphView } from "./graph/view.js";
export { ShardingView } from "./sharding/view.js";
