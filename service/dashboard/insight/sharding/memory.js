/** The memory of each device. Devices that need the same share a row. */

import { html } from "../../preact.js";
import { evaluate, sum } from "../sizes.js";
import { devicesText } from "../wording.js";
import { Bytes } from "./bytes.js";

const PARTS = { weights: "Weights", arguments: "Arguments", workspace: "Workspace" };

export function Memory({ memory, symbols }) {
  const sizesOf = (device) => Object.keys(PARTS).map((part) => device[part]);
  const rows = [...Map.groupBy(memory, (device) => sizesOf(device).join()).values()].map((alike) => ({
    devices: alike.map(({ device }) => device),
    sizes: sizesOf(alike[0]),
    numbers: sizesOf(alike[0]).map((size) => evaluate(size, symbols)),
  }));
  const most = Math.max(1, ...rows.map(({ numbers }) => sum(numbers.map((bytes) => bytes ?? 0))));
  const isPartial = rows.some(({ numbers }) => numbers.includes(null));
  return html`
    <section class="card memory">
      <header>
        <h2>Memory per device</h2>
        <p class="muted">
          Without caches and threads' scratch memory.${isPartial && " The bars leave out what depends on a symbol with no number."}
        </p>
      </header>
      <div class="scroller" tabindex="0">
        <table aria-label="Memory per device">
          <thead>
            <tr>
              <th>Devices</th>
              <td></td>
              ${Object.entries(PARTS).map(([part, title]) => html`<th class="number"><i class="swatch ${part}"></i>${title}</th>`)}
              <th class="number">Total</th>
            </tr>
          </thead>
          <tbody>
            ${rows.map(
              ({ devices, sizes, numbers }) => html`
                <tr>
                  <td>${devicesText(devices)}</td>
                  <td class="bar-cell"><${Bar} numbers=${numbers} most=${most} /></td>
                  ${[...sizes, sum(sizes)].map((size) => html`<td class="number"><${Bytes} size=${size} symbols=${symbols} /></td>`)}
                </tr>
              `,
            )}
          </tbody>
        </table>
      </div>
    </section>
  `;
}

function Bar({ numbers, most }) {
  const segment = (part, index) => html`<span class=${part} style=${{ width: `${(100 * (numbers[index] ?? 0)) / most}%` }}></span>`;
  return html`<div class="memory-bar">${Object.keys(PARTS).map(segment)}</div>`;
}
