/** The views of a function's graph and of its sharding. */

import { html } from "../preact.js";

export function GraphView({ fn }) {
  return html`<p>${fn.operations.length} ops in ${fn.kernels.length} kernels</p>`;
}

export function ShardingView({ fn }) {
  return html`<p>${fn.collectives.length} collectives on ${fn.devices.length} devices</p>`;
}
