"use strict";
{
  // A form whose answer never came, or was a download, can be sent again after this many milliseconds.
  const WAIT_FOR_ANSWER = 10000;
  const sentAt = new Map();

  // A browser sends a form again for each click, and shows only the last answer.
  document.addEventListener("submit", (event) => {
    const form = event.target;
    if (event.defaultPrevented || form.getAttribute("method") !== "post") return;
    if (sentAt.has(form) && event.timeStamp - sentAt.get(form) < WAIT_FOR_ANSWER) {
      event.preventDefault();
    } else {
      sentAt.set(form, event.timeStamp);
    }
  });
  window.addEventListener("pageshow", () => sentAt.clear());

  // After a quick answer, the second half of a double click lands on the next page, perhaps on its Apply.
  document.addEventListener("click", (event) => {
    const isSubmitButton = event.target.closest("button, input")?.type === "submit";
    if (isSubmitButton && event.detail > 1) event.preventDefault();
  });

  document.addEventListener("DOMContentLoaded", () => {
    // On Back, a browser fetches the page anew and fills in what was typed before, by each control's name.
    // Those old values would pass for edits of the new ones, and a ticked Delete would move to the next row.
    document.querySelector("[name=_opened]")?.form.setAttribute("autocomplete", "off");

    // A textarea cannot have a datalist, so a box beside it offers the site's URLs.
    const search = document.getElementById("ratelimits-url-search");
    const routes = document.getElementById("id_routes");
    const addRoute = () => {
      routes.value = `${routes.value.trim()}\n${search.value}`.trim();
      routes.scrollTop = routes.scrollHeight;
      search.value = "";
    };
    search?.addEventListener("change", addRoute);
    search?.addEventListener("keydown", (event) => {
      if (event.key !== "Enter") return;
      event.preventDefault(); // It would save the policy.
      addRoute();
    });
  });
}
