/** The fields in which the user gives numbers to a function's symbols. */

import { html, useLayoutEffect, useRef } from "../../preact.js";

const parameterOf = (name) => `size.${name}`;
const isCount = (text) => /^\d{1,15}$/.test(text);

/** @returns {Map<string, number>} Those that have a number. */
export function symbolsFromQuery(names, query) {
  const given = names.filter((name) => isCount(query[parameterOf(name)]));
  return new Map(given.map((name) => [name, Number(query[parameterOf(name)])]));
}

export function SymbolInputs({ names, query, change }) {
  if (!names.length) return null;
  const field = (name) => {
    const set = (text) => change({ [parameterOf(name)]: text });
    return html`<${Field} name=${name} text=${query[parameterOf(name)] ?? ""} set=${set} />`;
  };
  return html`
    <div class="row symbols" role="group" aria-label="Symbols">
      <span class="muted">Sizes for</span>
      ${names.map(field)}
    </div>
  `;
}

function Field({ name, text, set }) {
  const input = useRef();
  // The URL lags behind the keys, so it must not overwrite a field that is being typed in.
  useLayoutEffect(() => {
    if (document.activeElement !== input.current) input.current.value = text;
  }, [text]);
  return html`
    <label>
      <code>${name}</code>
      <input ref=${input} inputmode="numeric" placeholder="any" aria-invalid=${String(text !== "" && !isCount(text))}
        onInput=${(event) => set(event.target.value.trim())} />
    </label>
  `;
}
