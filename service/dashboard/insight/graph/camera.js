/**
 * The part of the drawing that is in view.
 *
 * @typedef {{x: number, y: number, scale: number}} Camera The drawing's point at the middle of the frame, and the zoom.
 * @typedef {{width: number, height: number}} Frame In pixels.
 */

const MARGIN = 16;
const NEAREST = 2;
const READABLE = 0.8;

const clamp = (value, least, most) => Math.min(Math.max(value, least), most);

export const middleOf = (box) => ({ x: box.x + box.width / 2, y: box.y + box.height / 2 });

export const overlap = (a, b) =>
  a.x <= b.x + b.width && b.x <= a.x + a.width && a.y <= b.y + b.height && b.y <= a.y + a.height;

export function visibleBox({ x, y, scale }, frame) {
  const [width, height] = [frame.width / scale, frame.height / scale];
  return { x: x - width / 2, y: y - height / 2, width, height };
}

export function fitted(whole, frame) {
  const scale = Math.min((frame.width - 2 * MARGIN) / whole.width, (frame.height - 2 * MARGIN) / whole.height, 1);
  return { ...middleOf(whole), scale };
}

/** All of the drawing if it can be read so, and otherwise its top. */
export function opening({ box: whole, cards }, frame) {
  const all = fitted(whole, frame);
  if (all.scale >= READABLE) return all;
  const scale = clamp((frame.width - 2 * MARGIN) / whole.width, READABLE, 1);
  const topmost = cards.reduce((a, b) => (b.box.y < a.box.y ? b : a));
  const slack = Math.max((whole.width - (frame.width - 2 * MARGIN) / scale) / 2, 0);
  const x = clamp(middleOf(topmost.box).x, all.x - slack, all.x + slack);
  return { x, y: Math.min((frame.height / 2 - MARGIN) / scale, all.y), scale };
}

/** Moves only if the box cannot be read where it is. */
export function revealing(camera, box, frame) {
  const seen = visibleBox(camera, frame);
  const spans = (start, length) => box[start] >= seen[start] && box[start] + box[length] <= seen[start] + seen[length];
  if (camera.scale < READABLE / 2) return { ...middleOf(box), scale: 1 };
  const middle = middleOf(box);
  return { ...camera, x: spans("x", "width") ? camera.x : middle.x, y: spans("y", "height") ? camera.y : middle.y };
}

export const panned = ({ x, y, scale }, right, down) => ({ x: x + right / scale, y: y + down / scale, scale });

/** `fixed`, in pixels from the middle of the frame, stays where it is. */
export function zoomed(camera, factor, whole, frame, fixed = { x: 0, y: 0 }) {
  const scale = clamp(camera.scale * factor, Math.min(fitted(whole, frame).scale, READABLE / 2), NEAREST);
  return panned({ ...panned(camera, fixed.x, fixed.y), scale }, -fixed.x, -fixed.y);
}

/** Keeps the drawing from being lost beyond the frame. */
export const confined = ({ x, y, scale }, whole) => ({ x: clamp(x, 0, whole.width), y: clamp(y, 0, whole.height), scale });
