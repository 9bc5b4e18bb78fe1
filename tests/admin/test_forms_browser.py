"""What a browser adds to a form: Back, double clicks and the size of the screen. In both admins."""

import pytest
from playwright.sync_api import expect

from tests.admin.test_browser import fill, open_section, pick, press
from tests.admin.test_unfold import serve

pytestmark = [pytest.mark.live, pytest.mark.browser]


@pytest.fixture(scope="module", params=[(), ("unfold",)], ids=["django", "unfold"])
def served(request, tmp_path_factory, chromium):
    yield from serve(tmp_path_factory.mktemp("forms"), chromium, *request.param)


@pytest.fixture
def page(served):
    page = served[1]
    page.set_viewport_size({"width": 1280, "height": 800})
    return page


def open_policy(page, name):
    page.goto("policy/")
    with page.expect_navigation():
        page.locator("#result_list").get_by_role("link", name=name, exact=True).click()


def click_twice(page, button):
    """The second click comes once the form has been sent, and before its answer. Returns how often it was sent."""
    posts = []

    def note(request):
        if request.method == "POST":
            posts.append(request)

    page.on("request", note)
    with page.expect_navigation():
        button.evaluate("""button => {
            button.click();
            const channel = new MessageChannel();
            channel.port1.onmessage = () => {
                for (const end = Date.now() + 200; Date.now() < end; );
                button.click();
            };
            channel.port2.postMessage("");
        }""")
    page.remove_listener("request", note)
    return len(posts)


def test_a_save_after_back_undoes_nothing(page):
    open_policy(page, "search")
    url = page.url
    fill(page, **{"limits-0-amount": "70"})
    press(page, "Save")
    with page.context.browser.new_context(storage_state=page.context.storage_state()) as context:
        other = context.new_page()
        other.goto(url)
        fill(other, **{"limits-0-amount": "10"})
        press(other, "Save")
    page.go_back()
    open_section(page, "Description")
    fill(page, description="Mine")
    press(page, "Save")
    for words in ("10 per day", "Mine"):
        expect(page.locator("#result_list tr", has_text="/search")).to_contain_text(words)


def test_back_after_deleting_a_limit_deletes_no_other(page):
    open_policy(page, "wide")
    page.locator("#id_limits-0-DELETE").dispatch_event("click")  # django-unfold hides the box behind an icon.
    press(page, "Save")
    page.go_back()
    press(page, "Save")
    limits = page.locator("#result_list tr", has_text="/api/**").locator(".field-allows div")
    expect(limits).to_have_text(["9,000 per hour", "20,000 per day"])


def test_a_double_click_imports_once(page):
    page.goto("policy/import/")
    fill(page, text='[policies.items]\nroutes = ["/api/items"]\nlimits = ["7/day"]\n')
    press(page, "Preview")
    assert click_twice(page, page.get_by_role("button", name="Apply these changes")) == 1
    expect(page.get_by_text("Imported: 1 change.")).to_be_visible()


def test_a_double_click_adds_one_override(page):
    page.goto("override/add/")
    fill(page, subject="198.51.100.7")
    page.locator("#id_action").select_option("block")
    assert click_twice(page, page.get_by_role("button", name="Save", exact=True)) == 1
    expect(page.locator("#result_list tr", has_text="198.51.100.7")).to_have_count(1)


def test_a_double_click_in_the_console_unlocks_once(page):
    page.goto("usage/?q=alice")
    assert click_twice(page, page.get_by_role("button", name="Unlock")) == 1


def test_the_second_half_of_a_double_click_presses_nothing_on_the_next_page(page):
    page.goto("policy/import/")
    fill(page, text='[policies.unseen]\nlimits = ["7/day"]\n')
    press(page, "Preview")
    page.get_by_role("button", name="Apply these changes").hover()
    page.mouse.down(click_count=2)
    page.mouse.up(click_count=2)
    press(page, "Preview")
    expect(page.get_by_role("table", name="What would change")).to_contain_text("unseen")


def test_a_policy_is_added_on_one_screen(page):
    def expect_one_screen():
        for control in ("#id_name", "#id_limits-0-amount", "#id_routes", "[name=_save]"):
            expect(page.locator(control)).to_be_in_viewport(ratio=0.99)

    page.goto("policy/add/")
    expect_one_screen()
    expect(page.locator("#id_ban")).to_be_hidden()
    suggested = page.locator("#ratelimits-urls option").evaluate_all("options => options.map(each => each.value)")
    assert "/health" in suggested
    assert not any(path.startswith("/back-office") for path in suggested)
    fill(page, name="health", routes="/contact", **{"limits-0-amount": "5", "limits-0-period": "min"})
    page.get_by_label("Add one of the site").fill("/health")
    page.keyboard.press("Enter")
    expect(page.locator("#id_routes")).to_have_value("/contact\n/health")
    press(page, "Save and continue editing")
    expect_one_screen()


def test_a_section_is_open_while_it_is_in_use_or_has_an_error(page):
    open_policy(page, "old")
    open_section(page, "Other policies")
    pick(page, "capped_by", "wide")
    open_section(page, "When it refuses a request")
    fill(page, ban="soon")
    press(page, "Save")
    expect(page.locator(".field-capped_by .select2-selection")).to_be_visible()
    expect(page.locator(".field-capped_by [data-href-template*='/delete/']")).to_have_count(0)
    expect(page.locator("#id_statuses")).to_be_hidden()
    expect(page.locator("#id_ban")).to_be_visible()
