// Keeps the end of the chat in view, unless the reader has scrolled up.

import { $ } from "./dom.js";

const SLACK_PIXELS = 4; // a zoomed page scrolls by fractions of a pixel

const view = $("main");
let isFollowing = true;
let lastTop = 0;

export function followEnd() {
  isFollowing = true;
  view.scrollTop = view.scrollHeight;
  lastTop = view.scrollTop;
}

// Only a move upwards ends the following. Being short of the end may mean that the chat has grown.
view.addEventListener("scroll", () => {
  const distanceToEnd = view.scrollHeight - view.scrollTop - view.clientHeight;
  if (distanceToEnd < SLACK_PIXELS) isFollowing = true;
  else if (view.scrollTop < lastTop) isFollowing = false;
  lastTop = view.scrollTop;
});

// What the reader unfolds must not be scrolled away.
view.addEventListener("click", (event) => {
  const summary = event.target.closest("summary");
  if (summary && !summary.parentElement.open) isFollowing = false;
});

// Sizes tell of every cause: new text, a picture that loads, a question box that grows.
const observer = new ResizeObserver(() => {
  if (isFollowing) followEnd();
});
observer.observe(view);
observer.observe($("#turns"));
