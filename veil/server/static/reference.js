// The API reference, drawn from the OpenAPI document.

import { h, table } from "./dom.js";

const spec = await (await fetch("/openapi.json")).json();
const { schemas } = spec.components;

const marked = (text, mark, inside, outside) => text.split(mark).map((piece, index) => (index % 2 ? inside : outside)(piece));
const prose = (text = "") => marked(text, "`", (piece) => h("code", piece), String);
const blocks = (text = "") => marked(text, "```", (piece) => h("pre", { tabindex: 0 }, piece.trim()), (piece) => h("p", prose(piece)));

function typeOf(schema) {
  const choices = schema.anyOf ?? schema.oneOf;
  if (schema.$ref) {
    const name = schema.$ref.split("/").pop();
    return h("a", { href: `#${name}`, onclick: () => (document.getElementById(name).open = true) }, name);
  }
  if (choices) return choices.map((choice, index) => [index > 0 && " | ", typeOf(choice)]);
  if (schema.items) return ["[", typeOf(schema.items), "]"];
  if (schema.enum || schema.const) return (schema.enum ?? [schema.const]).map((value) => `"${value}"`).join(" | ");
  return schema.type ?? "any";
}

function field(name, schema, required, description) {
  const preset = schema.default != null && ` Default: ${JSON.stringify(schema.default)}.`;
  return [h("code", name), h("code", typeOf(schema)), [required && "Required. ", prose(description), preset]];
}

function fieldsOf({ properties = {}, required = [] }) {
  const row = ([name, schema]) => field(name, schema, required.includes(name), schema.description);
  return table(["Field", "Type", ""], Object.entries(properties).map(row));
}

function operation({ method, path, summary, description, parameters = [], requestBody, responses }) {
  const given = requestBody?.content["application/json"].schema;
  const body = given && schemas[(given.anyOf?.[0] ?? given).$ref.split("/").pop()];
  const parameter = (one) => field(`${one.name} (${one.in})`, one.schema, one.required, one.description);
  const response = ([status, { content }]) => {
    const [[media, { schema }]] = Object.entries(content);
    return [status, h("code", media === "application/json" ? typeOf(schema) : media)];
  };
  return h(
    "details",
    h("summary", h("b.method", method.toUpperCase()), h("code.grow", path), h("span.muted", summary)),
    blocks(description),
    parameters.length > 0 && table(["Parameter", "Type", ""], parameters.map(parameter)),
    body && fieldsOf(body),
    table(["Status", "Body"], Object.entries(responses).map(response)),
  );
}

const operations = Object.entries(spec.paths).flatMap(([path, methods]) =>
  Object.entries(methods).map(([method, rest]) => ({ method, path, ...rest })),
);
const section = ([tag, some]) => [h("h2", tag), some.map(operation)];
const shape = ([name, schema]) =>
  h("details", { id: name }, h("summary", h("code", name)), h("p", prose(schema.description)), fieldsOf(schema));

document.documentElement.dataset.theme = localStorage.getItem("theme") ?? "system";
document.querySelector("main").append(
  h(
    "div",
    blocks(spec.info.description.replace("http://127.0.0.1:8345", location.origin)),
    [...Map.groupBy(operations, ({ tags }) => tags[0])].map(section),
    h("h2", "objects"),
    Object.entries(schemas).map(shape),
  ),
);
