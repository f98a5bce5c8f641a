/** Which devices hold which block of a tensor, as a picture and as a table. */

import { html } from "../../preact.js";
import { isNumber, resolve, shapeText, sum } from "../sizes.js";
import { devicesText } from "../wording.js";

/** With more columns than this, a block has room only for its devices. */
const MOST_ROOMY_COLUMNS = 8;

export function Slices({ value: { layout, shape, placement }, symbols }) {
  const resolved = (sizes) => sizes.map((size) => resolve(size, symbols));
  const slices = layout.slices.map((slice) => ({ ...slice, offset: resolved(slice.offset), shape: resolved(slice.shape) }));
  const split = [...shape.keys()].filter((dim) => layout.dims.includes(dim));
  // The end of a symbolic range is a sum that nobody would want to read.
  const hasRanges = slices.every(({ offset, shape }) => split.every((dim) => isNumber(offset[dim]) && isNumber(shape[dim])));
  const place = (slice) => html`<code>${hasRanges ? indexText(slice, split) : shapeText(slice.offset)}</code>`;
  return html`
    <${Blocks} slices=${slices} split=${split} rank=${shape.length} hue=${placement.hue} />
    <div class="scroller" tabindex="0">
      <table aria-label="Slices">
        <thead><tr><th>Devices</th><th>${hasRanges ? "Slice" : "Offset"}</th><th>Shape</th></tr></thead>
        <tbody>
          ${slices.map(
            (slice) => html`
              <tr>
                <td>${devicesText(slice.devices)}</td>
                <td>${isEmpty(slice) ? html`<span class="muted">nothing</span>` : place(slice)}</td>
                <td><code>${shapeText(slice.shape)}</code></td>
              </tr>
            `,
          )}
        </tbody>
      </table>
    </div>
  `;
}

const isEmpty = (slice) => slice.shape.includes(0);

const rangeText = ({ offset, shape }, dim) => `${offset[dim]}:${sum([offset[dim], shape[dim]])}`;

/** As NumPy would index the whole tensor. */
const indexText = (slice, split) => shapeText(slice.shape.map((_, dim) => (split.includes(dim) ? rangeText(slice, dim) : ":")));

/** The rows or columns of the picture: the distinct ranges of some dimensions, in proportion if all are numbers. */
function tracksOf(slices, dims) {
  const keyOf = (slice) => dims.map((dim) => rangeText(slice, dim)).join();
  const lengths = new Map(slices.map((slice) => [keyOf(slice), dims.map((dim) => slice.shape[dim])]));
  const keys = [...lengths.keys()];
  const isToScale = [...lengths.values()].flat().every(isNumber);
  const shares = [...lengths.values()].map((sizes) => (isToScale ? sizes.reduce((a, b) => a * b, 1) : 1));
  return {
    count: keys.length,
    isToScale,
    template: (least) => shares.map((share) => `minmax(${least}, ${share}fr)`).join(" "),
    lineOf: (slice) => String(keys.indexOf(keyOf(slice)) + 1),
    title: dims.length ? `dimension ${dims.join(", then ")}` : "",
  };
}

/** The last split dimension runs across, unless it is alone and not the tensor's last; the others run down. */
function Blocks({ slices, split, rank, hue }) {
  const [held, empty] = [slices.filter((slice) => !isEmpty(slice)), slices.filter(isEmpty)];
  const across = split.length > 1 || split[0] === rank - 1 ? split.slice(-1) : [];
  const [columns, rows] = [across, split.filter((dim) => !across.includes(dim))].map((dims) => tracksOf(held, dims));
  const isRoomy = columns.count <= MOST_ROOMY_COLUMNS;
  const grid = { gridTemplateColumns: columns.template("min-content"), gridTemplateRows: rows.template("min-content") };
  const notes = [
    empty.length > 0 && `Nothing is left for ${holders(empty.flatMap((slice) => slice.devices)).toLowerCase()}.`,
    !(columns.isToScale && rows.isToScale) && "Not to scale: the blocks depend on the symbols.",
  ];
  return html`
    <figure class="slices ${hue}">
      ${columns.title && html`<p class="across">${columns.title} →</p>`}
      ${rows.title && html`<p class="down">${rows.title} →</p>`}
      <div class="blocks" style=${grid} hidden=${!held.length} tabindex="0" role="img" aria-label="The tensor, cut into the slices below">
        ${held.map(
          (slice) => html`
            <div style=${{ gridColumn: columns.lineOf(slice), gridRow: rows.lineOf(slice) }}>
              <strong>${isRoomy ? holders(slice.devices) : devicesText(slice.devices)}</strong>
              ${isRoomy && slice.shape.every(isNumber) && html`<code>${shapeText(slice.shape)}</code>`}
            </div>
          `,
        )}
      </div>
      <figcaption class="muted">${notes.filter(Boolean).join(" ")}</figcaption>
    </figure>
  `;
}

const holders = (devices) => `${devices.length > 1 ? "Devices" : "Device"} ${devicesText(devices)}`;
