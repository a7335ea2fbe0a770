"use strict";
// Added to a page under test: once its charts are drawn, replaces its body with JSON of what a reader would find.
const errors = [];
addEventListener("error", (event) => errors.push(event.message));
addEventListener("unhandledrejection", (event) => errors.push(String(event.reason)));
addEventListener("securitypolicyviolation", (event) => errors.push(`it asked for ${event.blockedURI}`));

const texts = (root, selector) => [...root.querySelectorAll(selector)].map((node) => node.textContent);

// Moves the mouse onto the first value that has a text.
async function hover(chart) {
  const trace = chart.data.find((trace) => trace.hovertext);
  let [x, y] = [trace.x?.[0], trace.y?.[0]];
  if (trace.type === "heatmap") {
    y = trace.z.findIndex((row) => row.some((value) => value !== null));
    x = trace.z[y].findIndex((value) => value !== null);
  } else if (trace.type === "bar") {
    x /= 2;
  }
  const [area, { xaxis, yaxis }] = [chart.querySelector(".nsewdrag"), chart._fullLayout];
  const { left, top } = area.getBoundingClientRect();
  const at = { clientX: left + xaxis.d2p(x), clientY: top + yaxis.d2p(y), bubbles: true };
  area.dispatchEvent(new MouseEvent("mousemove", at));
  await new Promise((resume) => setTimeout(resume, 100));
  return texts(chart, ".hovertext").join(" ");
}

document.addEventListener("charts-drawn", async () => {
  const charts = [];
  for (const chart of document.querySelectorAll("[data-chart]")) {
    charts.push({
      section: chart.closest("section").querySelector("h2").textContent,
      axes: texts(chart, ".xtitle, .ytitle"),
      words: texts(chart, "text"),
      hover: await hover(chart),
    });
  }
  const seen = {
    errors,
    charts,
    sections: texts(document, "h2"),
    verdict: texts(document, "h1")[0],
    findings: texts(document, ".findings li"),
    planted: document.querySelectorAll("#planted, svg a[href*=planted], svg a[*|href*=planted]").length,
  };
  const escape = (letter) => `\\u${letter.charCodeAt(0).toString(16).padStart(4, "0")}`;
  document.body.replaceChildren(JSON.stringify(seen).replace(/[<>&\u00a0]/g, escape));
});
