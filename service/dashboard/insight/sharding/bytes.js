/** A size in bytes: the number once the symbols give one, and until then the expression. */

import { html } from "../../preact.js";
import { bytesText, countText, evaluate } from "../sizes.js";

/** A longer expression is folded away. */
const LONGEST_SHOWN = 40;

export function Bytes({ size, symbols }) {
  const bytes = evaluate(size, symbols);
  if (bytes !== null) return html`<span title="${countText(bytes)} bytes">${bytesText(bytes)}</span>`;
  const expression = html`<code class="expression">${bytesText(size)}</code>`;
  return size.length > LONGEST_SHOWN ? html`<details><summary>expression</summary>${expression}</details>` : expression;
}
