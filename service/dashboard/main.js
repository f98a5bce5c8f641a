/** Starts the dashboard, and picks the page that the route names. */

import { JobPage } from "./pages/job.js";
import { html, render } from "./preact.js";
import { useRoute } from "./router.js";

function App() {
  const { path, query } = useRoute();
  const [, id, tab] = path;
  return html`<main>${id ? html`<${JobPage} key=${id} id=${id} tab=${tab} query=${query} />` : html`<h1>Shardforge</h1>`}</main>`;
}

render(html`<${App} />`, document.body);
