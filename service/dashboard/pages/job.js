/** One job, and the tabs that show what the compiler made of it. */

import { getJson } from "../api.js";
import { GraphView, ShardingView } from "../insight/index.js";
import { useLoaded } from "../loading.js";
import { html } from "../preact.js";
import { href, navigate } from "../router.js";

const TABS = { graph: { title: "Graph", View: GraphView }, sharding: { title: "Sharding", View: ShardingView } };

export function JobPage({ id, tab = "graph", query }) {
  const { value, error } = useLoaded(
    async (signal) => [await getJson(`/jobs/${id}?wait=300`, signal), await getJson(`/jobs/${id}/report`, signal)],
    [id],
  );
  if (!value) return html`<p class="notice">${error?.message ?? "Loading…"}</p>`;
  const [job, report] = value;
  const names = Object.keys(report.functions);
  const name = names.includes(query.fn) ? query.fn : names[0];
  const link = (to, parameters) => href(["jobs", id, to], { fn: query.fn, ...parameters });
  const { View } = TABS[tab] ?? TABS.graph;
  return html`
    <div class="stack">
      <h1>${job.name ?? job.id}</h1>
      <select aria-label="Function" value=${name} onChange=${(event) => navigate(link(tab, { fn: event.target.value }))}>
        ${names.map((each) => html`<option>${each}</option>`)}
      </select>
      <nav class="tabs" aria-label="Views of the job">
        ${Object.entries(TABS).map(
          ([key, { title }]) => html`<a href=${link(key)} aria-current=${key === tab ? "page" : null}>${title}</a>`,
        )}
      </nav>
      <${View} key=${name} job=${job} report=${report} fn=${report.functions[name]} query=${query} link=${link} />
    </div>
  `;
}
