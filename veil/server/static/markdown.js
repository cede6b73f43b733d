// Elements from the tree that the server makes of Markdown.

import { h } from "./dom.js";

const TAGS = new Set(
  "a blockquote br code em h1 h2 h3 h4 h5 h6 hr li ol p pre s span strong table tbody td th thead tr ul".split(" "),
);

export function markdown(nodes) {
  return nodes.map((node) => {
    if (typeof node === "string") return node;
    const [tag, { href, start, title, class: name }, ...children] = node;
    const link = /^(https?:\/\/|mailto:)/i.test(href) && { href, title: href, target: "_blank", rel: "noreferrer" };
    return h(TAGS.has(tag) ? tag : "span", { start, title, class: name && `md-${name}`, ...link }, markdown(children));
  });
}
