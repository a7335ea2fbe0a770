"use strict";
// One chart at a time, so that the verdict shows at once.
(async () => {
  for (const place of document.querySelectorAll("[data-chart]")) {
    await Plotly.newPlot(place, JSON.parse(place.dataset.chart));
    await new Promise((resume) => setTimeout(resume));
  }
  document.dispatchEvent(new Event("charts-drawn"));
})();
